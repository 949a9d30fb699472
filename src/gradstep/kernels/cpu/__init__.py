"""The CPU back end, which Numba compiles."""
