"""Checks an engine against the model that it was built from: each conversion, the whole, and each kernel."""
