"""Questions about any graph: walking, constants, shapes, linear operators and lazy views of weights."""
