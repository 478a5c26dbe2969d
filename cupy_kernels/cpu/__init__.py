"""The kernels' NumPy twin."""
