"""The public functions, one a file. `onnx_qmoe` imports each on first use."""
