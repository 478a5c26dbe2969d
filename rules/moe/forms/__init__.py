"""One rule for each way of routing tokens to a core. A rule only proposes; the accounting and the proof decide."""

from onnx_qmoe.rules.moe.forms import (
    dense,
    gathered,
    gathered_outputs,
    masked_loop,
    nonzero_loop,
    one_hot_dispatch,
    sorted_groups,
)

RULES = (
    gathered.claim,
    one_hot_dispatch.claim,
    nonzero_loop.claim,
    sorted_groups.claim,
    gathered_outputs.claim,
    masked_loop.claim,
    dense.claim,
)
