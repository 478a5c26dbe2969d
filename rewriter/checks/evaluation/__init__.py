"""What `eval` measures: how far models are from their original, and how fast they run."""
