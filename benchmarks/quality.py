"""KL from the float model on held-out text, for each way of quantizing a trained model. Runs on the CPU.

    python -m benchmarks.quality EXPORT_FOLDER [ROW ...]

The text comes with Python, so that anyone can repeat the run: its language reference, the prose of its
docstrings, and its source. benchmarks.llama_cpp calibrates on other topics and other modules.
Every row's model stays in the temporary folder until all are compared.
"""

from __future__ import annotations

import argparse
import ast
import functools
import sysconfig
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx_ir as ir
import onnxruntime

import onnx_qmoe
from benchmarks.common import show
from onnx_qmoe.command import Command
from onnx_qmoe.cupy_kernels.arrays import Packed
from onnx_qmoe.cupy_kernels.cpu.encoder import assemble
from onnx_qmoe.cupy_kernels.layout import pack
from onnx_qmoe.editing.builder import MICROSOFT, Builder
from onnx_qmoe.editing.copying import live_nodes, remove_made_dead
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.text import find_tokenizer
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.io.load import load
from onnx_qmoe.ops.qmoe.activations import attributes
from onnx_qmoe.ops.qmoe.node import qmoe_nodes, read_qmoe
from onnx_qmoe.ops.splice import Splice
from onnx_qmoe.pipeline import plan_models
from onnx_qmoe.planning.settings import resolve_options
from onnx_qmoe.quantization.device import choose_device
from onnx_qmoe.quantization.writer import write_model

FLOAT = ir.DataType.FLOAT
SEQUENCES, LENGTH = 9, 512
ROWS = {
    "rtn": {"method": "rtn"},
    "default": {},
    "zero points": {"zero_points": True},
    **{name: {"format": name} for name in ("int8", "int3", "int2", "mxfp4", "nvfp4")},
    **{name: {"format": name, "target": "cuda"} for name in ("fp8", "wfp4afp8")},
    "dense int4": {"dense": "int4"},
    "dense int4, zero points": {"dense": "int4", "zero_points": True},
}
PEERS = ("absmax/8", "accuracy_level=0", "MatMulNBitsQuantizer", "Olive k-quant")


def texts(half: int) -> list[str]:
    """Three kinds of text. Halves 0 and 1 share no topic and no module."""
    modules = [
        path.read_text(encoding="utf-8")
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[half::2]
    ]
    prose = [text for source in modules if len(text := ast.get_docstring(ast.parse(source)) or "") > 500]
    reference = [topics[name] for name in sorted(topics) if len(topics[name]) < 12000][half::2]
    return [
        "\n\n".join(reference),
        "\n\n".join(prose),
        "\n\n".join(source[len(source) // 2 :][:3000] for source in modules),
    ]


def evaluation_ids(folder: Path) -> np.ndarray:
    tokenizer = find_tokenizer(folder)
    kinds = [list(tokenizer.encode(text).ids) for text in texts(1)]
    return np.array([ids[n * len(ids) // 4 :][:LENGTH] for ids in kinds for n in range(1, SEQUENCES // 3 + 1)])


def absmax_over_eight(source: Path, output: Path) -> None:
    """What CudaQuantizer computes: int4 in blocks of 32, with the scale absmax / 8."""

    def matrix(replacement, which: int, expert: int) -> Packed:
        _, linears, shape, scheme = replacement.projections[which]
        parts = [read_weight(linear.matrix) for linear in linears[expert]]
        blocks = assemble(parts, shape, scheme).reshape(shape[0], -1, 32)
        scales = np.abs(blocks).max(axis=2, keepdims=True) / 8
        codes = (np.rint(blocks / np.maximum(scales, 1e-30)).clip(-8, 7) + 8).astype(np.uint8)
        return Packed(
            pack(codes.reshape(1, *shape), scheme),
            scales[None, ..., 0].astype(scheme.scale_type),
        )

    with Command("rewrite", source, None, None) as command:
        [plan] = plan_models(command, resolve_options({"target": "cpu"}), [load(source)])
    splice = Splice(plan.loaded.model, plan.replacements, device := choose_device("cpu"))
    splice.apply(ready={each.site: functools.partial(matrix, each) for each in plan.replacements})
    write_model(splice.model, splice.jobs, output, device, None)


def with_float_activations(source: Path, output: Path) -> None:
    import onnx

    onnx_qmoe.rewrite(source, output, target="cpu", no_validate=True)
    model = onnx.load(output, load_external_data=False)
    for node in (node for node in model.graph.node if node.op_type == "QMoE"):
        next(each for each in node.attribute if each.name == "accuracy_level").i = 0
    output.write_bytes(model.SerializeToString())


def matmul_nbits_quantizer(source: Path, output: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(source), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(output), use_external_data_format=True)


def olive_k_quant(source: Path, output: Path) -> None:
    from olive.model import ONNXModelHandler
    from olive.passes.olive_pass import create_pass_from_dict
    from olive.passes.onnx.kquant_quantization import OnnxKQuantQuantization

    quantizer = create_pass_from_dict(
        OnnxKQuantQuantization, {"block_size": 32, "save_as_external_data": True}, disable_search=True
    )
    quantizer.run(ONNXModelHandler(str(source)), str(output.parent))  # given a file name, it drops the suffix


def decode_to_float_moe(model: ir.Model) -> ir.Model:
    """The same function as float MoE nodes, for the formats that the CPU runs slowly or not at all."""
    were_live, build = live_nodes(model), Builder(model, "decoded/")

    def stack(found, which: int) -> ir.Tensor:
        mlps = map(found.mlp, range(found.experts))
        parts = ([mlp.down] if which else filter(None, (mlp.gate, mlp.up)) for mlp in mlps)
        arrays = [np.stack([part.matrix for part in each], axis=1) for each in parts]
        return ir.Tensor(np.stack(arrays).reshape(found.experts, -1, arrays[0].shape[-1]))

    for number, found in enumerate([read_qmoe(node) for node in qmoe_nodes(model)][::-1]):
        if found.precision.format.grid == "int" or found.mlp(0).up.bias is not None:
            continue
        first, second = (
            build.initializer(
                f"{number}.{which}",
                ir.LazyTensor(functools.partial(stack, found, which), FLOAT, ir.Shape([found.experts, *each.shape])),
            )
            for which, each in enumerate(found.projections)
        )
        x, logits = (build.cast(value, FLOAT) for value in found.node.inputs[:2])
        settings = {"k": found.k, "normalize_routing_weights": 1} | attributes(found.activation, interleaved=True)
        result = build.op("MoE", x, logits, first, None, second, domain=MICROSOFT, **settings)
        build.replace(found.node.outputs[0], build.cast(result, found.dtype))
    remove_made_dead(model, were_live)
    return model


def tokens_a_second(path: Path, ids: np.ndarray) -> float:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    maker = FeedMaker(load(path).model, path.parent)
    names, feeds, times = [output.name for output in session.get_outputs()], maker.make(ids[:1, :8]), []
    for step in range(32):
        started = time.perf_counter()
        outputs = dict(zip(names, session.run(None, feeds), strict=True))
        times.append(time.perf_counter() - started)
        caches = {past: outputs[present] for present, past in maker.carry.items()}
        feeds = maker.make(ids[:1, 8 + step, None], 8 + step, caches)
    return 1 / float(np.median(times[16:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a float32 export with its tokenizer.json")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of: {'; '.join([*ROWS, *PEERS[1:]])}")
    arguments = parser.parse_args()
    source, makers = (
        arguments.folder / "model.onnx",
        (absmax_over_eight, with_float_activations, matmul_nbits_quantizer, olive_k_quant),
    )
    ids, rows = evaluation_ids(arguments.folder), [PEERS[0], *(arguments.rows or [*ROWS, *PEERS[1:]])]
    costs, models = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for number, row in enumerate(rows):
            output, started = Path(scratch, str(number), "model.onnx"), time.perf_counter()
            output.parent.mkdir()
            if row in ROWS:
                onnx_qmoe.rewrite(source, output, no_validate=True, device="cpu", **{"target": "cpu"} | ROWS[row])
            else:
                makers[PEERS.index(row)](source, output)
            seconds, loaded = time.perf_counter() - started, load(output)
            speed = "-" if row.endswith("fp8") else f"{tokens_a_second(output, ids):.1f}"
            costs.append([f"{loaded.nbytes / 1e6:.0f}", f"{seconds:.0f}", speed])
            models.append(decode_to_float_moe(loaded.model))
            print(row, *costs[-1], sep=" | ", flush=True)
        result = onnx_qmoe.evaluate(source, models, inputs={"input_ids": ids}, provider="cpu")
    table = [
        ["", "KL", "of absmax/8", "KL past token 0", "top-1", "file, MB", "made in, s", "tokens/s"],
        ["float", 0, 0, 0, "100%", f"{result.original.bytes / 1e6:.0f}", "", f"{tokens_a_second(source, ids):.1f}"],
    ]
    for row, model, cost in zip(rows, result.models, costs, strict=True):
        figures = [f"{model.kl:.4f}", f"{model.kl / result.models[0].kl:.2f}", f"{model.kl_past_first_token:.4f}"]
        table.append([row, *figures, f"{model.top1:.1%}", *cost])
    show(f"KL in nats a token on {SEQUENCES} x {LENGTH} tokens", table)


if __name__ == "__main__":
    main()
