"""What --dense takes outside the experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.io.arrays import are_equal
from onnx_qmoe.ops.embedding import EmbeddingSite
from onnx_qmoe.ops.matmul_nbits import MatMulSite
from onnx_qmoe.ops.rotary import Table, smaller_tables
from onnx_qmoe.ops.site import Site
from onnx_qmoe.planning.candidates import is_named
from onnx_qmoe.proof.learned import why_not_learned
from onnx_qmoe.rules.embeddings import Embedding, find_embeddings
from onnx_qmoe.rules.fusions.tied_tables import tie_heads
from onnx_qmoe.rules.matmuls import MatMul, find_matmuls
from onnx_qmoe.rules.moe.layer import Finding
from onnx_qmoe.rules.rotary import find_rotary_tables
from onnx_qmoe.text import some_names

_OLDEST_OPSET = 13  # that has the glue's operators as we write them


class Outside(NamedTuple):
    sites: list[Site]  # the MatMuls first, so that a tied head owns its table
    tables: dict[ir.Value, Table]
    excluded: set[str]  # the names of the weights that the user keeps
    notes: list[str]


def find_outside(model: ir.Model, experts: Sequence[Finding], exclude: Sequence[str], dense: str | None) -> Outside:
    excluded: set[str] = set()
    if dense is None or model.opset_imports.get("", 0) < _OLDEST_OPSET:
        return Outside([], {}, excluded, [])

    def is_wanted(*names: str) -> bool:
        if any(is_named(pattern, *names) for pattern in exclude):
            excluded.update(names)
        return excluded.isdisjoint(names)

    computed: dict[str, list[str]] = {}  # by what shows it

    def is_learned(found: MatMul | Embedding) -> bool:
        reason = why_not_learned(found.matrix)
        if reason is not None:
            computed.setdefault(reason, []).append(found.weights_name)
        return reason is None

    pairs = find_rotary_tables(model)
    wanted_pairs = [pair for pair in pairs if is_wanted(*(table.name or "" for table in pair))]
    tables = {value: table for pair in wanted_pairs for value, table in smaller_tables(pair)}
    matmuls = [each for each in find_matmuls(model, experts) if is_wanted(*each.aliases) and is_learned(each)]
    embeddings = []
    if dense == "auto":
        rotary = [table.name or "" for pair in pairs for table in pair]
        gathered = find_embeddings(model, experts, matmuls, rotary)
        embeddings = [each for each in gathered if is_wanted(*each.aliases) and is_learned(each)]
    sites: list[Site] = [MatMulSite(*each) for each in enumerate(tie_heads(matmuls, embeddings, are_equal))]
    sites += [EmbeddingSite(*each) for each in enumerate(embeddings)]
    notes = [f"{some_names(names)} left in float, as no learned weight: {why}" for why, names in computed.items()]
    return Outside(sites, tables, excluded, notes)
