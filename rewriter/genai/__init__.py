"""What makes a folder one that onnxruntime-genai loads, and that can be uploaded."""
