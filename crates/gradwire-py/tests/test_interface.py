"""The public interface. `interface.txt` lists it, so that a change shows in a review."""

import inspect
import os
from pathlib import Path

import gradwire.accelerate
import gradwire.lightning
import gradwire.torch
import gradwire.transformers
import gradwire.vllm
import torch


def is_error(item):
    """An exception's arguments and members are Python's own, and change with its version."""
    return inspect.isclass(item) and issubclass(item, Exception)


def describe(name, item):
    if not callable(item) or is_error(item):
        return name
    parameters = inspect.signature(item).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return f"{name}{inspect.Signature(bare)}"


def test_compress_shows_and_passes_on_every_argument_of_state(monkeypatch):
    names = [*inspect.signature(gradwire.torch.State).parameters]
    assert {*names} <= {*inspect.signature(gradwire.torch.compress).parameters}
    assert all(f"\n{name}: " in gradwire.torch.compress.__doc__.replace("  ", "") for name in names)
    given = {name: object() for name in names if name != "process_group"}
    monkeypatch.setattr(gradwire.torch, "State", lambda codec, **others: {"codec": codec, **others})
    assert gradwire.torch.compress(torch.nn.Linear(1, 1), **given) == given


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
    for module in [gradwire.accelerate, gradwire.lightning, gradwire.transformers, gradwire.vllm]:
        lines += [describe(f"{module.__name__}.{n}", getattr(module, n)) for n in module.__all__]
    listing = Path(__file__).parent / "data/interface.txt"
    if os.environ.get("INSTA_UPDATE") == "always":
        listing.write_text("\n".join(lines) + "\n")
    assert lines == listing.read_text().splitlines()
