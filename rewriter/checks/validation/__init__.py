"""Tells a broken model from a quantized one, given the two models alone."""
