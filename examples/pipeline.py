"""QMoEPass between onnxscript's rewrite rules and onnx-ir's own passes.

python examples/pipeline.py model.onnx output.onnx
"""

import sys
from pathlib import Path

import onnx_ir as ir
import onnxscript.rewriter
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

import onnx_qmoe

source, output = map(Path, sys.argv[1:])
drop_identities = onnxscript.rewriter.pattern.RewriteRule(
    lambda op, x: op.Identity(op.Identity(x)), lambda op, x: op.Identity(x)
)
pipeline = ir.passes.PassManager(
    [
        onnx_qmoe.QMoEPass(target="portable"),  # first, while the graph is as the exporter wrote it
        onnxscript.rewriter.RewritePass([drop_identities]),
        ClearMetadataAndDocStringPass(),
    ]
)
model = pipeline(ir.load(source)).model
ir.save(model, output, external_data=output.name + ".data")  # the weights are quantized here, one tensor at a time
sys.exit(onnx_qmoe.validate(source, output).exit_status)
