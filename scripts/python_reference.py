"""Writes docs/python.md from the package's signatures and docstrings.

python scripts/python_reference.py [--check]

It reads the sources and imports nothing, so it needs neither a build nor PyTorch.
"""

import argparse
import ast
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "crates/gradwire-py/python/gradwire"
PAGE = ROOT / "docs/python.md"
MODULES = ["torch", "transformers", "accelerate", "lightning", "vllm", "gpu_select", ""]
"""Within the package, in the order of the page. The last is the package itself."""
HEAD = """\
# Python reference

`python scripts/python_reference.py` writes this page from the docstrings, so edit those. `help()`
shows the same text. To get started, read [Speed up a job](pytorch.md)."""
WIDEST_SIGNATURE = 100


@functools.cache
def parsed(file: Path) -> ast.Module:
    return ast.parse(file.read_text())


def file_of(module: Path) -> Path:
    return module / "__init__.py" if module.is_dir() else module.with_suffix(".py")


def name_of(node: ast.stmt) -> str | None:
    """The name that a statement defines, also if it is an attribute of `self`."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            return ast.unparse(target).removeprefix("self.")
    return None


def find(file: Path, name: str) -> tuple[Path, ast.stmt] | None:
    """Follows the package's imports to the last definition of a name, which skips overloads."""
    for node in reversed(parsed(file).body):
        if name_of(node) == name:
            return file, node
        if isinstance(node, ast.ImportFrom) and node.level and node.module:
            source = file_of(file.parents[node.level - 1] / node.module.replace(".", "/"))
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return find(source, alias.name)
    return None


def value_of(file: Path, value: ast.expr) -> ast.expr:
    """Replaces the name of a constant with its value."""
    found = find(file, value.id) if isinstance(value, ast.Name) else None
    return found[1].value if found and isinstance(found[1], ast.Assign) else value


def parameters(file: Path, function: ast.FunctionDef) -> list[str]:
    def shown(argument: ast.arg, default: ast.expr | None = None) -> str:
        text = argument.arg
        text += f": {ast.unparse(argument.annotation)}" if argument.annotation else ""
        return text + (f" = {ast.unparse(value_of(file, default))}" if default else "")

    given = function.args
    required: list[ast.expr | None] = [None] * (len(given.args) - len(given.defaults))
    listed = [*map(shown, given.args, [*required, *given.defaults])]
    if given.vararg or given.kwonlyargs:
        listed.append("*" + (shown(given.vararg) if given.vararg else ""))
    listed += map(shown, given.kwonlyargs, given.kw_defaults)
    listed += ["**" + shown(given.kwarg)] if given.kwarg else []
    return [each for each in listed if each.partition(":")[0] != "self"]


def signature(name: str, listed: list[str], returns: ast.expr | None = None) -> str:
    end = f") -> {ast.unparse(returns)}" if returns else ")"
    text = f"{name}({', '.join(listed)}{end}"
    if len(text) > WIDEST_SIGNATURE:
        text = "\n".join([f"{name}(", *(f"    {each}," for each in listed), end])
    return fenced(text.replace("'", '"'))


def fenced(code: str) -> str:
    # Blocks that are marked `python` are run as samples.
    return f"```py\n{code}\n```"


def markdown(docstring: str) -> Iterator[str]:
    """Turns indented examples into blocks of code, and `Args` and `Raises` into tables."""
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        title, _, rest = paragraph.partition("\n")
        if heading := {"Args:": "argument | meaning", "Raises:": "raises | when"}.get(title):
            entries = re.split(r"\n(?=\S)", textwrap.dedent(rest))
            pairs = (" ".join(entry.split()).split(": ", 1) for entry in entries)
            rows = (f"| `{name}` | {meaning} |" for name, meaning in pairs)
            yield "\n".join([f"| {heading} |", "| --- | --- |", *rows])
        elif paragraph.startswith("    "):
            yield fenced(textwrap.dedent(paragraph))
        else:
            yield paragraph


def attributes(body: list[ast.stmt]) -> Iterator[tuple[str, str]]:
    """The properties, and the attributes that a docstring follows."""
    for node, following in zip(body, [*body[1:], None], strict=True):
        match node, following:
            case ast.FunctionDef(name="__init__", body=inner), _:
                yield from attributes(inner)
            case ast.FunctionDef(decorator_list=[ast.Name(id="property")]) as getter, _:
                yield getter.name, ast.get_docstring(getter) or ""
            case ast.Assign() | ast.AnnAssign(), ast.Expr(value=ast.Constant(value=str(text))):
                yield name_of(node) or "", text


def constructor(file: Path, kind: ast.ClassDef) -> list[str] | None:
    """The parameters of a class's own `__init__`, of a dataclass, or of a base in the package."""
    for node in kind.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            return parameters(file, node)
    if kind.decorator_list:
        return [ast.unparse(node) for node in kind.body if isinstance(node, ast.AnnAssign)]
    for found in (find(file, ast.unparse(base)) for base in kind.bases):
        if found and isinstance(found[1], ast.ClassDef):
            return constructor(found[0], found[1])
    return None


def describe(file: Path, node: ast.FunctionDef | ast.ClassDef, path: str) -> Iterator[str]:
    docstring = ast.get_docstring(node)
    if docstring is None:
        sys.exit(f"{path} is public, and has no docstring")
    if isinstance(node, ast.FunctionDef):
        yield signature(node.name, parameters(file, node), node.returns)
        yield from markdown(docstring)
        return
    listed = constructor(file, node)
    # A class whose constructor takes a private type is made by the package alone.
    if listed is not None and not any(": _" in each for each in listed):
        yield signature(node.name, listed)
    yield from markdown(docstring)
    public = [pair for pair in attributes(node.body) if not pair[0].startswith("_")]
    if rows := [f"| `{name}` | {' '.join(text.split())} |" for name, text in public]:
        yield "\n".join(["| attribute | meaning |", "| --- | --- |", *rows])
    methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
    for method in methods:
        # The methods that have no docstring are hooks, which a framework calls.
        if ast.get_docstring(method) and not method.decorator_list and method.name[0] != "_":
            yield f"#### `{node.name}.{method.name}`"
            yield from describe(file, method, f"{path}.{method.name}")


def section(module: str) -> Iterator[str]:
    file, title = file_of(PACKAGE / module), f"gradwire.{module}".rstrip(".")
    yield f"## `{title}`"
    yield from markdown(ast.get_docstring(parsed(file)) or "")
    (exported,) = (node for node in parsed(file).body if name_of(node) == "__all__")
    assert isinstance(exported, ast.Assign)
    # Functions come before classes, and `compress` first of all.
    names = sorted(ast.literal_eval(exported.value), key=lambda n: (n != "compress", n < "a"))
    for name in names:
        found = find(file, name)
        is_the_packages = module and found == find(file_of(PACKAGE), name)
        if found and not is_the_packages and isinstance(found[1], ast.FunctionDef | ast.ClassDef):
            yield f"### `{title}.{name}`"
            yield from describe(found[0], found[1], f"{title}.{name}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the Python reference.")
    parser.add_argument("--check", action="store_true", help="only fail if the page is stale")
    titles = (f"gradwire.{module}".rstrip(".") for module in MODULES)
    contents = "\n".join(f"- [`{title}`](#{title.replace('.', '')})" for title in titles)
    parts = [HEAD, contents, *(part for module in MODULES for part in section(module))]
    text = "\n\n".join(parts) + "\n"
    if not parser.parse_args().check:
        PAGE.write_text(text)
    elif text != PAGE.read_text():
        sys.exit("docs/python.md is stale; run `python scripts/python_reference.py`")


if __name__ == "__main__":
    main()
