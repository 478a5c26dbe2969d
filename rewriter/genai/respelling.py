"""Spells a chat template again, in the part of Jinja that onnxruntime-genai's engine reads as transformers does.

Text becomes string literals, so that no rule for white space applies, and every operation gets brackets.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Mapping, Sequence

from jinja2 import nodes

from onnx_qmoe.datasets.sandbox import environment, without_training_marks

# onnxruntime-genai unwraps the tools that it is given, unless the template has these words.
_HEADER = "{#- Spelt again by onnx-qmoe for onnxruntime-genai. Each tool keeps its tool.function. -#}"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "lteq": "<=", "gt": ">", "gteq": ">=", "in": "in"}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})
_ALWAYS_GIVEN = ("tools", "documents")
_IMPLIED = ("ensure_ascii=false", "case_sensitive=true")  # arguments that it lacks, and behaves as if it had
_UPPER = "in_upper_case"
_UPPER_MACRO = (
    "{%- macro in_upper_case(lower_case) -%}{%- for letter in lower_case -%}{{- letter.capitalize() -}}"
    "{%- endfor -%}{%- endmacro -%}"
)
# What it lacks, by the name and the number of arguments, in terms of what it has.
_FILTERS = {
    ("replace", 2): "(({0} | string).split({1}) | join({2}))",
    ("capitalize", 0): "{0}.capitalize()",
    ("upper", 0): "(in_upper_case({0} | string))",
    ("title", 0): "{0}.title()",
    ("first", 0): "({0} | list)[0]",
    ("reverse", 0): "({0} | list)[::-1]",
    ("trim", 1): "{0}.strip({1})",
    ("d", 1): "({0} | default({1}))",
}
_METHODS = {
    ("replace", 2): "({0}.split({1}) | join({2}))",
    ("keys", 0): "({0} | items | map(attribute=0) | list)",
    ("values", 0): "({0} | items | map(attribute=1) | list)",
    ("upper", 0): "(in_upper_case({0}))",
    ("lower", 0): "({0} | lower)",
    ("join", 1): "({1} | join({0}))",
}
_TESTS = {
    ("undefined", 0): "(not ({0} is defined))",
    ("true", 0): "(({0} is boolean) and {0})",
    ("false", 0): "(({0} is boolean) and (not {0}))",
    ("sequence", 0): "(({0} is sequence) or ({0} is string) or ({0} is mapping))",
    ("odd", 0): "(({0} % 2) == 1)",
    ("even", 0): "(({0} % 2) == 0)",
    ("in", 1): "({0} in {1})",
    **dict.fromkeys((("eq", 1), ("equalto", 1), ("sameas", 1)), "({0} == {1})"),
    ("ne", 1): "({0} != {1})",
}


class Unspellable(Exception):
    """The template has a construct with no counterpart."""


def literal(value: object) -> str:
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if value is None:
        return "none"
    return json.dumps(value)


def respelt(templates: Mapping[str, str], variables: Mapping[str, str]) -> str:
    """Takes the templates by name, and the special tokens. With tools, transformers takes the one named `tool_use`."""
    trees = {name: environment().parse(without_training_marks(text)) for name, text in templates.items()}
    body = trees["default"].body
    if "tool_use" in trees:
        body = [nodes.If(nodes.Name("tools", "load"), trees["tool_use"].body, [], body)]
    used = {name.name for statement in body for name in statement.find_all(nodes.Name)}
    lines = [f"{{%- set {name} = {literal(value)} -%}}" for name, value in variables.items() if name in used]
    lines += [f"{{%- set {name} = {name} if {name} is defined else none -%}}" for name in _ALWAYS_GIVEN if name in used]
    statements = list(_block(body, 0))
    if any(_UPPER in line for line in statements):
        lines.append(_UPPER_MACRO)
    return "\n".join([_HEADER, *lines, *statements]) + "\n"


def without_spaces_after(template: str, tokens: Sequence[str]) -> str:
    """Makes a template drop one space after each of these tokens, for a tokenizer that puts one there itself."""
    text = "whole_text"
    for token in tokens:
        text = f"({text}.split({literal(f'{token} ')}) | join({literal(token)}))"
    return f"{{%- set whole_text -%}}\n{template}{{%- endset -%}}\n{{{{- {text} -}}}}\n"


def _block(statements: Sequence[nodes.Node], depth: int) -> Iterator[str]:
    for statement in statements:
        for part in _statement(statement):
            if isinstance(part, str):
                yield "  " * depth + part
            else:
                yield from _block(part, depth + 1)


def _tag(text: str) -> str:
    return f"{{%- {text} -%}}"


def _statement(node: nodes.Node) -> list[str | Sequence[nodes.Node]]:
    """Returns its own lines, and between them its blocks."""
    match node:
        case nodes.Output():
            return [f"{{{{- {_spelt(each)} -}}}}" for each in node.nodes]
        case nodes.If():
            parts: list[str | Sequence[nodes.Node]] = [_tag(f"if {_spelt(node.test)}"), node.body]
            for branch in node.elif_:
                parts += [_tag(f"elif {_spelt(branch.test)}"), branch.body]
            return [*parts, *_otherwise(node.else_), _tag("endif")]
        case nodes.For(recursive=False):
            head = f"for {_target(node.target)} in {_spelt(node.iter)}"
            if node.test is not None:
                head += f" if {_spelt(node.test)}"
            return [_tag(head), node.body, *_otherwise(node.else_), _tag("endfor")]
        case nodes.Assign():
            return [_tag(f"set {_target(node.target)} = {_spelt(node.node)}")]
        case nodes.AssignBlock(filter=None):
            return [_tag(f"set {_target(node.target)}"), node.body, _tag("endset")]
        case nodes.Macro():
            defaults = [""] * (len(node.args) - len(node.defaults)) + [f"={_spelt(each)}" for each in node.defaults]
            parameters = ", ".join(each.name + default for each, default in zip(node.args, defaults, strict=True))
            return [_tag(f"macro {node.name}({parameters})"), node.body, _tag("endmacro")]
        case nodes.Break() | nodes.Continue():
            return [_tag(type(node).__name__.lower())]
    raise Unspellable(type(node).__name__)


def _otherwise(body: Sequence[nodes.Node]) -> list[str | Sequence[nodes.Node]]:
    if not body:
        return []
    return [_tag("else"), body]


def _target(node: nodes.Node) -> str:
    if isinstance(node, nodes.Tuple):
        return ", ".join(map(_target, node.items))
    if isinstance(node, nodes.NSRef):
        return f"{node.name}.{node.attr}"
    return _spelt(node)


def _spelt(node: nodes.Node | None) -> str:
    match node:
        case None:
            return ""
        case nodes.TemplateData():
            return literal(node.data)
        case nodes.Const():
            return literal(node.value)
        case nodes.Name():
            return node.name
        case nodes.List() | nodes.Tuple():
            return f"[{', '.join(map(_spelt, node.items))}]"
        case nodes.Dict():
            return f"{{ {', '.join(f'{_spelt(pair.key)}: {_spelt(pair.value)}' for pair in node.items)} }}"
        case nodes.Getattr():
            return f"{_owner(node.node)}.{node.attr}"
        case nodes.Getitem(arg=nodes.Const(value=str())):
            return f"{_owner(node.node)}[{_spelt(node.arg)}]"
        case nodes.Getitem():
            return f"{_spelt(node.node)}[{_spelt(node.arg)}]"
        case nodes.Slice():
            return f"{_spelt(node.start)}:{_spelt(node.stop)}:{_spelt(node.step)}".removesuffix(":") or ":"
        case nodes.BinExpr():
            return f"({_spelt(node.left)} {node.operator} {_spelt(node.right)})"
        case nodes.UnaryExpr():
            return f"({node.operator} {_spelt(node.node)})"
        case nodes.Concat():
            return functools.reduce("({} ~ {})".format, map(_spelt, node.nodes))
        case nodes.CondExpr():
            return f"({_spelt(node.expr1)} if {_spelt(node.test)} else {_spelt(node.expr2) or literal('')})"
        case nodes.Compare():
            return _comparison(node)
        case nodes.Call() | nodes.Filter() | nodes.Test() if not (node.dyn_args or node.dyn_kwargs):
            return _call(node)
    raise Unspellable(type(node).__name__)


def _owner(node: nodes.Node) -> str:
    """Spells what an attribute is taken from. A string's first item is none there, which has no attributes."""
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const) and node.arg.value == 0:
        return f"({_spelt(node)} or {{ }})"
    return _spelt(node)


def _comparison(node: nodes.Compare) -> str:
    left, parts = _spelt(node.expr), []
    for operand in node.ops:
        right = _spelt(operand.expr)
        if operand.op == "notin":
            parts.append(f"(not ({left} in {right}))")
        else:
            parts.append(f"({left} {_COMPARISONS[operand.op]} {right})")
        left = right
    return functools.reduce("({} and {})".format, parts)


def _call(node: nodes.Call | nodes.Filter | nodes.Test) -> str:
    values = list(map(_spelt, node.args))
    keywords = [f"{each.key}={_spelt(each.value)}" for each in node.kwargs]
    arguments = ", ".join([*values, *(each for each in keywords if each not in _IMPLIED)])
    if isinstance(node, nodes.Call):
        method = node.node
        if not isinstance(method, nodes.Getattr):
            return f"({_spelt(method)}({arguments}))"
        if (method.attr, len(values)) in _METHODS:
            return _METHODS[method.attr, len(values)].format(_spelt(method.node), *values)
        return f"{_spelt(method.node)}.{method.attr}({arguments})"
    table, word = (_FILTERS, "|") if isinstance(node, nodes.Filter) else (_TESTS, "is")
    if (node.name, len(values)) in table and not keywords:
        return table[node.name, len(values)].format(_spelt(node.node), *values)
    return f"({_spelt(node.node)} {word} {node.name}{arguments and f'({arguments})'})"
