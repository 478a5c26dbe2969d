"""Holds the claims of docs/architecture.md that import-linter cannot, by reading the source."""

import ast
import functools
from pathlib import Path

import pytest

from onnx_qmoe import targets
from onnx_qmoe.cupy_kernels.grids import GRIDS
from onnx_qmoe.targets import PROVIDERS, TARGETS
from onnx_qmoe.targets.target import Provider, Target

ROOT = Path(__file__).parents[1]
NAMES = {*TARGETS, *PROVIDERS, *(provider.runtime_name for provider in PROVIDERS.values())}
# Constants that are only other names for one target or provider.
SINGLE_RECORDS = {name for name, value in vars(targets).items() if isinstance(value, Target | Provider)}
INTERFACE = {"Site", "Replacement", "QuantizedNode"}


@functools.cache
def syntax_nodes(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def offences(is_offence, folders=("rewriter",), outside=None):
    paths = [path for folder in folders for path in sorted((ROOT / folder).rglob("*.py"))]
    return [
        f"{path.relative_to(ROOT)}:{node.lineno}: {ast.unparse(node)}"
        for path in paths
        if outside not in path.relative_to(ROOT).parts
        for node in syntax_nodes(path)
        if is_offence(node)
    ]


def compared(node):
    """List the expressions that a comparison, a `match` or a test of a string's ends looks at."""
    match node:
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.Match():
            return [node.subject, *(case.pattern for case in node.cases)]
        case ast.Call(func=ast.Attribute(attr="startswith" | "endswith")):
            return [node.func.value, *node.args]
    return []


def last_name(node):
    match node:
        case ast.Name():
            return node.id
        case ast.Attribute():
            return node.attr
    return ""


def literals(expressions):
    return {part.value for each in expressions for part in ast.walk(each) if isinstance(part, ast.Constant)}


def singles_out_a_target(node):
    """Whether it takes one target or provider by its name or from its module, or compares a name with one's."""
    match node:
        case ast.ImportFrom(module="onnx_qmoe.targets"):
            return any(alias.name.lower() in NAMES or alias.name in SINGLE_RECORDS for alias in node.names)
        case ast.ImportFrom(module=str(module)):
            return module.removeprefix("onnx_qmoe.targets.") in NAMES
        case ast.Subscript(value=table, slice=key) | ast.Call(func=ast.Attribute(value=table), args=[key, *_]) if (
            last_name(table) in ("TARGETS", "PROVIDERS")
        ):
            return isinstance(key, ast.Constant)
    # `--device cpu` and `--source-layout cuda` share their words with targets.
    is_other_option = any(
        word in ast.unparse(each) for each in compared(node) for word in ("device", "request", "layout")
    )
    return bool(literals(compared(node)) & NAMES) and not is_other_option


def operator_classes():
    """Find the subclasses, in ops/, of the three classes that other packages see."""
    paths = (ROOT / "rewriter" / "ops").rglob("*.py")
    classes = [node for path in paths for node in syntax_nodes(path) if isinstance(node, ast.ClassDef)]
    found = set(INTERFACE)
    while more := {each.name for each in classes if found & set(map(last_name, each.bases))} - found:
        found |= more
    return found - INTERFACE


OPERATOR_CLASSES = operator_classes()


def asks_for_an_operator(node):
    match node:
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, classes]) | ast.MatchClass(cls=classes):
            return any(last_name(part) in OPERATOR_CLASSES for part in ast.walk(classes))
    return any(last_name(each) in OPERATOR_CLASSES for each in compared(node))


def asks_for_a_form(node):
    """Whether it tests a layer's `form`, which tells the exporter."""
    return any(isinstance(each, ast.Attribute) and each.attr == "form" for each in compared(node))


def asks_for_a_grid(node):
    return any(last_name(each) == "grid" for each in compared(node)) and bool(literals(compared(node)) & set(GRIDS))


def test_nothing_outside_targets_singles_out_a_target():
    assert offences(singles_out_a_target, outside="targets") == []


def test_nothing_outside_ops_asks_for_an_operators_classes():
    assert offences(asks_for_an_operator, outside="ops") == []


def test_nothing_after_the_rules_knows_the_exporter():
    assert offences(asks_for_a_form) == []


def test_nothing_tests_a_grids_name():
    assert offences(asks_for_a_grid, ("rewriter", "cupy_kernels")) == []


@pytest.mark.parametrize(
    ("is_offence", "source"),
    [
        (singles_out_a_target, "provider.name == 'cuda'"),
        (singles_out_a_target, "target is TARGETS['cpu']"),
        (singles_out_a_target, "from onnx_qmoe.targets import webgpu"),
        (singles_out_a_target, "from onnx_qmoe.targets.cuda import PROVIDER"),
        (asks_for_an_operator, "isinstance(site, (MoeSite, int))"),
        (asks_for_an_operator, "type(found) is QmoeNode"),
        (asks_for_a_form, "layer.form in DENSE_FORMS"),
        (asks_for_a_grid, "scheme.grid.endswith('fp8')"),
    ],
)
def test_an_offence_is_seen(is_offence, source):
    assert any(map(is_offence, ast.walk(ast.parse(source))))
