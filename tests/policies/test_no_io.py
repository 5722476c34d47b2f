"""Imports are checked by import-linter. A builtin or a method of Path needs none."""

import ast
from pathlib import Path, PurePath

import policies

# Text and dataclasses have a `replace` too, and a match has a `group`.
PATH_IO = set(dir(Path)) - set(dir(PurePath)) - {"replace", "group"}


def io_calls(source):
    called = [node.func for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    functions = {each.id for each in called if isinstance(each, ast.Name)}
    methods = {each.attr for each in called if isinstance(each, ast.Attribute)}
    return functions & {"open", "print", "input"} | methods & PATH_IO


def test_policies_touch_no_file():
    assert io_calls("open(a); b.read_text(); c.upper()") == {"open", "read_text"}
    sources = list(Path(policies.__file__).parent.rglob("*.py"))
    assert sources
    assert {path: calls for path in sources if (calls := io_calls(path.read_text()))} == {}
