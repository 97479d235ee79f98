"""Fusion, layout and the memory plan: from a graph to kernels and the buffers that they work on."""
