"""From a Hugging Face name or a checkpoint to a float export, with mobius in a child process."""
