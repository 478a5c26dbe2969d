"""The CUDA kernels and their launcher."""
