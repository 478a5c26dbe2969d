"""From a Hugging Face name or a checkpoint to a float model, by tracing transformers' own code."""
