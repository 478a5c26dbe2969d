"""One file for each way of routing tokens to an expert MLP, with one function `match(mlp) -> Match | Miss`.

A form only proposes which value holds the router's choice; the accounting and the proof decide.
"""

from importlib import import_module

_IN_ORDER_OF_TRIAL = (
    "gathered",
    "one_hot_dispatch",
    "nonzero_loop",
    "sorted_groups",
    "gathered_outputs",
    "masked_loop",
    "dense",
)
FORMS = [import_module(f"{__name__}.{name}").match for name in _IN_ORDER_OF_TRIAL]
