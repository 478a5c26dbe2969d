"""Arrays in, bytes out: the quantizing kernels, their launcher and their NumPy reference. Internal to onnx_qmoe."""
