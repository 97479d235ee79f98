"""Commands for those who work on truefuse."""
