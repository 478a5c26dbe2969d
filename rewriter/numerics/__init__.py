"""What sites compute, in NumPy."""
