"""The `onnx-qmoe` command. It imports ONNX only once it has work to do."""
