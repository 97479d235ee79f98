"""Importing this package fills the table of converters."""
