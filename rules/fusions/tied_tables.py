"""Gather(A, ids), MatMul(x, Transpose(B)) -> both from A, where B is a copy of A."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from onnx_qmoe.rules.embeddings import Embedding
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.rules.matmuls import MatMul


def tie_heads(
    matmuls: Sequence[MatMul], embeddings: Sequence[Embedding], are_equal: Callable[[Weight, Weight], bool]
) -> list[MatMul]:
    """Give each MatMul an embedding's own view for its matrix, if the two hold the same numbers."""
    return [_tied(matmul, embeddings, are_equal) for matmul in matmuls]


def _tied(matmul: MatMul, embeddings: Sequence[Embedding], are_equal: Callable[[Weight, Weight], bool]) -> MatMul:
    for embedding in embeddings:
        if (embedding.matrix.shape, embedding.dtype) != (matmul.matrix.shape, matmul.dtype):
            continue
        if embedding.matrix.key == matmul.matrix.key or are_equal(embedding.matrix, matmul.matrix):
            return dataclasses.replace(matmul, matrix=embedding.matrix)
    return matmul
