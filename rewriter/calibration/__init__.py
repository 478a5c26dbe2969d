"""Statistics from the model itself, error feedback with them, and a format for each layer."""
