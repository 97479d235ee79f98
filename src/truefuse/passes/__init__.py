"""Rewrites of the graph that hold for every target."""
