"""Times truefuse beside its peers. Run the modules from the root of the checkout, as `python -m benchmarks.run`."""
