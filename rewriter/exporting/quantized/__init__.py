"""One module for each way in which checkpoints are published quantized. Each gives lazy views of codes and scales."""
