"""The CUDA back end, which Triton compiles."""
