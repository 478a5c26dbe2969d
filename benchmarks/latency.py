"""One Qwen3-30B-shaped layer in ONNX Runtime: before, after, and the bare QMoE node."""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import onnx_qmoe
from benchmarks.common import median_seconds, qwen, show
from fixtures.synthetic import FORMS, TYPES, write_model
from onnx_qmoe.cupy_kernels.cuda.driver import find_driver
from onnx_qmoe.targets import TARGETS
from onnx_qmoe.targets.formats import FORMATS

DEVICE = "cuda" if find_driver() else "cpu"
TOKENS = (1, 512 if DEVICE == "cuda" else 128)
ROUNDS = 9 if DEVICE == "cuda" else 1
GATHERED_PREFILL_BYTES = 40e9  # that form copies a matrix for each token and expert


class Timed:
    def __init__(self, path: Path, graph: bool = False) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        provider = (
            ("CUDAExecutionProvider", {"enable_cuda_graph": int(graph)}) if DEVICE == "cuda" else "CPUExecutionProvider"
        )
        self.session = onnxruntime.InferenceSession(path, options, [provider], enable_fallback=False)

    def cpu_nodes(self) -> int:
        return sum(len(p.get_nodes()) for p in self.session.get_provider_graph_assignment_info() if "CPU" in p.ep_name)

    def microseconds(self, tokens: int) -> float:
        binding, random, kept = self.session.io_binding(), np.random.default_rng(0), []
        for value in self.session.get_inputs():
            dtype = np.float16 if "float16" in value.type else np.float32
            array = random.standard_normal((*[1] * (len(value.shape) - 2), tokens, value.shape[-1])).astype(dtype)
            kept.append(onnxruntime.OrtValue.ortvalue_from_numpy(array, DEVICE, 0))
            binding.bind_ortvalue_input(value.name, kept[-1])
        kept.append(onnxruntime.OrtValue.ortvalue_from_shape_and_type(kept[0].shape(), dtype, DEVICE, 0))
        binding.bind_ortvalue_output("y", kept[-1])
        first = median_seconds(lambda: self.session.run_with_iobinding(binding), 1)
        repeats = int(np.clip(0.3 / first, 3, 300))
        return 1e6 * median_seconds(lambda: self.session.run_with_iobinding(binding), repeats, repeats // 10)


def bare_node(path: Path, **changes: int) -> Path:
    """The model's QMoE node alone, with its logits as an input and some attributes changed."""
    model = onnx.load(path, load_external_data=False)
    node = next(node for node in model.graph.node if node.op_type == "QMoE")
    weights = [tensor for tensor in model.graph.initializer if tensor.name in node.input]
    node.input[:2], node.output[0] = ["x", "logits"], "y"
    for attribute in node.attribute:
        if attribute.name in changes:
            attribute.i = changes[attribute.name]
    is_int3 = any(a.name == "expert_weight_bits" and a.i == 3 for a in node.attribute)
    dtype = onnx.TensorProto.FLOAT16 if DEVICE == "cuda" or is_int3 else onnx.TensorProto.FLOAT
    widths = {"x": qwen().hidden, "logits": qwen().experts, "y": qwen().hidden}
    x, logits, y = (
        onnx.helper.make_tensor_value_info(name, dtype, ["tokens", width]) for name, width in widths.items()
    )
    model.graph.CopyFrom(onnx.helper.make_graph([node], "bare", [x, logits], [y], weights))
    (bare := path.with_name("bare.onnx")).write_bytes(model.SerializeToString())
    return bare


def rewritten(source: Path, **options) -> Path:
    output = source.with_name("qmoe.onnx")
    onnx_qmoe.rewrite(source, output, target=DEVICE, no_validate=True, force=True, **options)
    return output


def source_model(folder: Path, **changes) -> Path:
    shutil.rmtree(folder / "latency", ignore_errors=True)
    changes = {"dtype": "fp16" if DEVICE == "cuda" else "fp32", "residual": False} | changes
    return write_model(qwen(**changes), folder / "latency" / "model.onnx")


def forms(folder: Path) -> None:
    header = ["form", "router", *(f"{when}, {count}" for count in TOKENS for when in ("before", "after"))]
    rows = [
        [
            *header,
            "of a bare node, 1",
            *(["as a CUDA graph", "of a bare node", "CPU nodes"] if DEVICE == "cuda" else []),
        ]
    ]
    cases = [{"form": form} for form in FORMS[:4]] + [
        {"form": FORMS[1], "router": router} for router in ("softmax", "sigmoid")
    ]
    cases += [{"form": FORMS[1], "dtype": "fp32"}] * (DEVICE == "cuda")
    for case in cases:
        spec, source = qwen(**case), source_model(folder, **case)
        before, figures = Timed(source), []
        gathered = (
            3 * spec.hidden * spec.inner * spec.k * np.dtype(TYPES[spec.dtype]).itemsize * (spec.form == FORMS[1])
        )
        earlier = [
            before.microseconds(n)
            if n == 1 or (DEVICE == "cuda" and n * gathered < GATHERED_PREFILL_BYTES) or not gathered
            else None
            for n in TOKENS
        ]
        del before
        after, bare = Timed(output := rewritten(source)), Timed(bare_node(output))
        # One token is bound by the host, whose pace drifts: the two take turns, and each keeps its best round.
        single, alone = np.min([(after.microseconds(1), bare.microseconds(1)) for _ in range(ROUNDS)], axis=0)
        later = [single, after.microseconds(TOKENS[1])]
        figures += [f"{time:.0f}" if time else "-" for pair in zip(earlier, later, strict=True) for time in pair]
        figures.append(f"{later[0] / alone:.2f}")
        if DEVICE == "cuda":  # capturing fails if a node or a copy runs on the CPU
            captured = Timed(output, graph=True).microseconds(1)
            figures += [
                f"{captured:.0f}",
                f"{captured / Timed(bare_node(output), graph=True).microseconds(1):.2f}",
                after.cpu_nodes(),
            ]
        rows.append([spec.form, spec.router + (", fp32" if "dtype" in case else ""), *figures])
    show(f"One layer on {DEVICE}, int4 block 32, microseconds for so many tokens", rows)


def formats(folder: Path) -> None:
    source, counts = source_model(folder, form=FORMS[3]), (1, 16, TOKENS[1])
    rows = [["format", "rewrite, s", *(f"{count} tokens, us" for count in counts)]]
    cases = [{"format": name} for name, chosen in FORMATS.items() if TARGETS[DEVICE].blocks(chosen)] + [
        {"format": "int4", "zero_points": True}
    ]
    for case in cases:
        seconds = median_seconds(lambda case=case: rewritten(source, **case), 1, warm_ups=int(DEVICE == "cuda"))
        times = ["-"] * len(counts)
        if FORMATS[case["format"]].in_pypi_builds:
            bare = Timed(bare_node(source.with_name("qmoe.onnx")))
            times = [f"{bare.microseconds(count):.0f}" for count in counts]
        rows.append([case["format"] + " with zero points" * ("zero_points" in case), f"{seconds:.2f}", *times])
        print(*rows[-1], sep=" | ", flush=True)
        if DEVICE == "cpu" and case == {"format": "int4"}:
            bare = Timed(bare_node(source.with_name("qmoe.onnx"), accuracy_level=0))
            rows.append(["int4 with accuracy_level=0", "", *(f"{bare.microseconds(count):.0f}" for count in counts)])
    show(f"Formats on {DEVICE}: one layer's rewrite, and its QMoE node", rows)
