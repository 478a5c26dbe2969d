"""Reading models and weights, and writing an output so that nothing is ever lost."""
