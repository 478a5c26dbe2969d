"""Graph in, MoeLayer or Refusal out. Knows nothing of quantization. Internal to onnx_qmoe."""
