"""What sites compute, and how far two results are apart, in NumPy."""
