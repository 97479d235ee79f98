"""The parts of `python -m sweeps.fuzz`: programs as text, their generator, the check and the shrinker."""
