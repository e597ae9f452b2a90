"""The `torch` backend on a CPU: kernels, and the passes that put them in a graph."""
