"""A checkpoint as one of transformers' models, with its weights left in their files."""

from __future__ import annotations

import copy
import functools
import gc
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_layers import GradientCheckpointingLayer

from onnx_qmoe.errors import InputError, RefusedError
from onnx_qmoe.exporting.checkpoint import CONFIG, Checkpoint
from onnx_qmoe.exporting.quantized.methods import announced
from onnx_qmoe.exporting.quantized.reading import float_views
from onnx_qmoe.exporting.tensors import blank_codes, blank_view
from onnx_qmoe.exporting.tracing.aliases import family_named_by, require_the_same_model
from onnx_qmoe.exporting.tracing.merging import Adapter
from onnx_qmoe.exporting.tracing.stacking import restacked
from onnx_qmoe.exporting.tracing.stored import Stored, onnx_type
from onnx_qmoe.genai.model_types import vision_model_type
from onnx_qmoe.text import first_line, some_names

os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # its threads would be outside inference mode
transformers.logging.disable_progress_bar()
gc.set_threshold(1 << 17)  # a trace makes many long-lived objects


def read_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    settings = checkpoint.plain_config()
    family = own = settings["model_type"]
    if own not in transformers.CONFIG_MAPPING:
        family = family_named_by(checkpoint.read(CONFIG) | settings)
    if family is None:
        raise RefusedError(
            f"{checkpoint.label} is of the family {own}, which transformers {transformers.__version__} does not "
            "support, and we run no code from a model's repository"
        )
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, CONFIG).write_text(json.dumps(settings | {"model_type": family}), encoding="utf-8")
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"transformers cannot read {CONFIG} of {checkpoint.label}: {first_line(error, 160)}") from None
    if family != own:
        require_the_same_model(config, checkpoint.label)
    return config


def model_class(config: PreTrainedConfig) -> Any:
    """Returns the class that generates text from a checkpoint with this config, with its towers if it has any."""
    mappings = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if not classes:
        raise RefusedError(f"transformers has no causal language model of the family {config.model_type}")
    return next((each for each in classes if each.config_class is type(config)), classes[0])


def has_vision(config: PreTrainedConfig) -> bool:
    """Whether the folder gets the model's vision tower."""
    return vision_model_type(config.model_type) is not None and not getattr(
        config.vision_config, "deepstack_visual_indexes", None
    )


def untrained(config: PreTrainedConfig) -> PreTrainedModel:
    return model_class(config)._from_config(
        copy.deepcopy(config), dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def tensors_of(checkpoint: Checkpoint, config: PreTrainedConfig) -> dict[str, Stored]:
    """Returns the checkpoint's tensors, or before the download blanks in their places."""
    with torch.device("meta"):
        model = untrained(config)
    if checkpoint.is_downloaded:
        views = float_views(checkpoint.stored_tensors(), checkpoint.quantization())
        return restacked({name: Stored(view, frozenset([name])) for name, view in views.items()}, model)
    grid, blanks = announced(checkpoint.quantization()), {}
    for name, tensor in model.state_dict().items():
        view = blank_view(name, onnx_type(tensor.dtype), tensor.shape)
        if grid is not None and tensor.ndim == 3:  # the experts, which decide the size
            view = blank_codes(name, tensor.shape, grid)
        if name not in model.all_tied_weights_keys:
            blanks[name] = Stored(view, frozenset())
    return revert_weight_conversion(model, blanks)


def load(
    checkpoint: Checkpoint, config: PreTrainedConfig, tensors: Mapping[str, Stored], dtype: torch.dtype
) -> PreTrainedModel:
    """Loads the tensors by transformers' own rules, and merges the adapter."""
    loader = functools.partial(_load, checkpoint, config, dtype)
    if checkpoint.adapter is None or not checkpoint.is_downloaded:
        return loader(tensors)
    return Adapter(checkpoint.adapter).merge_into(loader, tensors)


def _load(
    checkpoint: Checkpoint, config: PreTrainedConfig, dtype: torch.dtype, tensors: Mapping[str, Stored]
) -> PreTrainedModel:
    """Raises where transformers would draw a missing weight."""
    model, found = model_class(config).from_pretrained(
        None,
        config=config,
        state_dict=dict(tensors),
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    for name, stored, expected in sorted(found["mismatched_keys"]):
        raise InputError(
            f"{checkpoint.label} has {name} of shape {list(stored)}, and its config asks for {list(expected)}"
        )
    if found["missing_keys"]:
        raise InputError(
            f"{checkpoint.label} lacks weights that its config asks for: {some_names(sorted(found['missing_keys']))}"
        )
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        tensor.label = name
    return model.requires_grad_(False)


def layers_of(model: PreTrainedModel) -> dict[str, torch.nn.Module]:
    """Returns the decoder's layers by their names."""
    own = set(model.get_decoder().modules())
    return {
        name: each
        for name, each in model.named_modules()
        if isinstance(each, GradientCheckpointingLayer) and each in own
    }


def watch_layers(model: PreTrainedModel, visit: Any) -> None:
    """Passes the hidden states before and after each layer through `visit`, with the name of what has computed them."""

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (visit(args[0], None), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": visit(kwargs["hidden_states"], None)}

    def after(name: str, _: Any, __: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return (visit(output[0], name), *output[1:])
        return visit(output, name)

    for name, layer in layers_of(model).items():
        layer.register_forward_pre_hook(before, with_kwargs=True)
        layer.register_forward_hook(functools.partial(after, name))
