"""The troubleshooting page quotes real messages, and lacks none of the Python package's."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/troubleshooting.md").read_text()
TABLES = [block for block in PAGE.split("\n\n") if block.startswith("| message |")]
QUOTED = [row.split("`")[1] for table in TABLES for row in table.splitlines()[2:]]
MODULES = [ast.parse(file.read_text()) for file in ROOT.glob("crates/gradwire-py/python/**/*.py")]
CONSTANTS = {
    ast.unparse(node.targets[0]): node.value
    for module in MODULES
    for node in module.body
    if isinstance(node, ast.Assign)
}
RUN_TIME_ERRORS = {"RuntimeError", "ConnectionError", "PermissionError", "TimeoutError"}
"""A `TypeError` or a `ValueError` names a wrong argument, and need not be on the page."""


def text_of(node):
    """A string with `{}` for its variable parts, or nothing for any other expression."""
    if isinstance(node, ast.JoinedStr):
        return "".join(text_of(part) or "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def python_strings():
    for module in MODULES:
        docstrings = {node.value for node in ast.walk(module) if isinstance(node, ast.Expr)}
        yield from (text_of(node) for node in ast.walk(module) if node not in docstrings)


def rust_strings():
    for file in ROOT.glob("crates/*/src/**/*.rs"):
        code = file.read_text().partition("#[cfg(test)]\nmod tests")[0]
        # Comments and characters are matched too, so that their quotes open no string.
        for text in re.findall(r"""//[^\n]*|'\\?"'|"((?:[^"\\]|\\.)*)\"""", code, re.S):
            yield re.sub(r"\\\n\s*", "", text)


def warnings_and_run_time_errors():
    for call in (n for module in MODULES for n in ast.walk(module) if isinstance(n, ast.Call)):
        name = ast.unparse(call.func)
        if call.args and (name in RUN_TIME_ERRORS or name.endswith(".warn")):
            # A channel's `warn` takes a subject first.
            message = call.args[0 if name == "warnings.warn" else -1]
            yield text_of(CONSTANTS.get(ast.unparse(message), message))


def is_quoted(quoted, text):
    return re.search(".*".join(map(re.escape, quoted.split("…"))), text, re.S)


STRINGS = {*python_strings(), *rust_strings()}


@pytest.mark.parametrize("quoted", QUOTED)
def test_a_quoted_message_is_in_the_code(quoted):
    assert any(is_quoted(quoted, text) for text in STRINGS)


def test_every_warning_and_run_time_error_is_quoted():
    messages = {*filter(None, warnings_and_run_time_errors())}
    assert messages and QUOTED
    assert [text for text in messages if not any(is_quoted(each, text) for each in QUOTED)] == []
