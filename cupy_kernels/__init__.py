"""Arrays in, bytes out: the quantizing kernels, their launcher and their NumPy twin. Internal to onnx_qmoe."""
