"""The public interface, which is kept for good: `interface.txt` may only gain."""

import inspect
from pathlib import Path

import gradwire.accelerate
import gradwire.lightning
import gradwire.torch
import gradwire.transformers


def is_error(item):
    """An exception's arguments and members are Python's own, and change with its version."""
    return inspect.isclass(item) and issubclass(item, Exception)


def describe(name, item):
    if not callable(item) or is_error(item):
        return name
    parameters = inspect.signature(item).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return f"{name}{inspect.Signature(bare)}"


def test_the_names_and_arguments_are_those_on_record():
    lines = []
    for module in [gradwire, gradwire.gpu_select, gradwire.torch]:
        for name in module.__all__:
            path, item = f"{module.__name__}.{name}", getattr(module, name)
            lines.append(describe(path, item))
            members = (
                inspect.getmembers(item) if inspect.isclass(item) and not is_error(item) else []
            )
            lines += [describe(f"{path}.{n}", member) for n, member in members if n[0] != "_"]
    # The adapters' other members are their frameworks' own.
    for module in [gradwire.accelerate, gradwire.lightning, gradwire.transformers]:
        lines += [describe(f"{module.__name__}.{n}", getattr(module, n)) for n in module.__all__]
    recorded = (Path(__file__).parent / "data/interface.txt").read_text().splitlines()
    assert [line for line in lines if line not in recorded] == []
    current = {line.partition("(")[0]: line for line in lines}
    for old in recorded:
        assert takes_every_call_of(current[old.partition("(")[0]], old), old


def takes_every_call_of(new, old):
    """A signature that has gained optional arguments is a new line, and its old line stays."""
    for before, after in zip(arguments(old), arguments(new), strict=True):
        if after[: len(before)] != before or not all("=" in each for each in after[len(before) :]):
            return False
    return True


def arguments(line):
    """Those that may be positional, and those that are keywords only."""
    positional, _, keywords = line.partition("(")[2].removesuffix(")").partition("*")
    return [part.replace(",", " ").split() for part in (positional, keywords)]
