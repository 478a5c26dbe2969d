"""The job stream: weights from their files, through an encoder, into the output."""
