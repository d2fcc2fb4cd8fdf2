"""The public interface, which is kept for good: `interface.txt` may only gain."""

import inspect
from pathlib import Path

import gradwire.torch


def describe(name, item):
    if not callable(item):
        return name
    parameters = inspect.signature(item).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return f"{name}{inspect.Signature(bare)}"


def test_the_names_and_arguments_are_those_on_record():
    lines = []
    for module in [gradwire, gradwire.torch]:
        for name in module.__all__:
            path, item = f"{module.__name__}.{name}", getattr(module, name)
            lines.append(describe(path, item))
            members = inspect.getmembers(item) if inspect.isclass(item) else []
            lines += [describe(f"{path}.{n}", member) for n, member in members if n[0] != "_"]
    assert lines == (Path(__file__).parent / "data/interface.txt").read_text().splitlines()
