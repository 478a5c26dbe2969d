"""One rule for each way of routing tokens to a core. A rule only proposes; the proof decides."""

from onnx_qmoe.rules.moe.forms import dense, gathered, masked_loop, nonzero_loop, sorted_groups

RULES = (gathered.claim, sorted_groups.claim, nonzero_loop.claim, masked_loop.claim, dense.claim)
