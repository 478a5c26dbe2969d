"""The name under which checks/validation imports LINEAR_OPS."""

from onnx_qmoe.rules.graph.operators import LINEAR_OPS as PRODUCTS

__all__ = ["PRODUCTS"]
