"""ONNX Runtime, in a child process: two CUDA stacks never meet, memory comes back, an abort becomes a message."""
