"""The encoder and the decoder in NumPy: the reference for the kernels, and their fallback without a GPU."""
