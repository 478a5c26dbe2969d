"""Questions about any graph: walking, constants, shapes, products and lazy views of weights."""
