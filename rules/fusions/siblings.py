"""MatMul(x, Q), MatMul(x, K), MatMul(x, V) -> Split(MatMul(x, [Q, K, V]))"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from onnx_qmoe.rules.matmuls import MatMul


def find_siblings(matmuls: Iterable[MatMul]) -> list[list[MatMul]]:
    """Find the groups of two or more MatMuls that read one value in one graph, each in the order given."""
    groups: dict[Hashable, list[MatMul]] = {}
    for matmul in matmuls:
        groups.setdefault((matmul.x, matmul.node.graph), []).append(matmul)
    return [group for group in groups.values() if len(group) > 1]
