"""Serves E2B's code interpreter protocol inside a sandbox, on real Jupyter kernels."""
