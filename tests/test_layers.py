"""What a user of each crate has to build."""

import ast
import functools
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BELOW = {
    "gpu-device": set(),
    "gpu-select": {"gpu-device"},
    "ptx-jit": {"gpu-device"},
    "cudnn-tensor": {"gpu-device"},
    "quantize": {"gpu-device", "ptx-jit"},
    "grad-reduce": {"gpu-device", "ptx-jit", "quantize"},
}
BELOW["gradwire"] = set(BELOW)
BELOW["gradwire-py"] = set(BELOW) - {"cudnn-tensor"}


def built_for(crate, *options):
    command = ["cargo", "tree", "--locked", "--edges=normal", "--prefix=none", f"--package={crate}"]
    tree = subprocess.run(
        [*command, *options], cwd=ROOT, check=True, text=True, stdout=subprocess.PIPE
    )
    return {line.split()[0] for line in tree.stdout.splitlines()} - {crate}


def test_every_crate_has_a_layer():
    assert {path.name for path in (ROOT / "crates").iterdir()} == set(BELOW)


@pytest.mark.parametrize("crate", BELOW)
def test_a_crate_builds_only_the_layers_below_it(crate):
    assert built_for(crate, "--all-features") & set(BELOW) == BELOW[crate]


@pytest.mark.parametrize("crate", BELOW)
def test_a_library_user_builds_no_command_line_parser(crate):
    assert "clap" not in built_for(crate, "--no-default-features")
    assert ("clap" in built_for(crate)) == (crate in ("gpu-select", "gradwire"))


@pytest.mark.parametrize("crate", ["quantize", "grad-reduce"])
def test_without_its_default_features_a_crate_builds_nothing_of_cuda(crate):
    cuda = {"cudarc", "gpu-device", "ptx-jit"}
    assert cuda <= built_for(crate)
    assert not cuda & built_for(crate, "--no-default-features")


PACKAGE = Path(__file__).parents[1] / "crates/gradwire-py/python/gradwire/torch"


def imported_by(module):
    """The modules of `gradwire.torch` that a module names, wherever in it."""
    for node in ast.walk(ast.parse(module.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = module.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in node.names:
                places = [base / name.name, base]
                files = [f for p in places for f in (p.with_suffix(".py"), p / "__init__.py")]
                found = next(filter(Path.is_file, files), None)
                if found and found.is_relative_to(PACKAGE):
                    yield found


@functools.cache
def longest_chain(module):
    return [module.name, *max(map(longest_chain, imported_by(module)), key=len, default=[])]


def test_the_python_package_is_at_most_seven_modules_deep():
    chain = longest_chain(PACKAGE / "__init__.py")
    assert 3 < len(chain) <= 7, chain


def test_the_python_package_scans_neither_heap_nor_stack_and_has_torchs_private_names_in_one_file():
    for module in PACKAGE.rglob("*.py"):
        text = module.read_text()
        assert not re.search(r"\bgc\b|_getframe|currentframe|inspect\.stack", text), module
        names = [ast.unparse(n) for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Attribute)]
        private = [name for name in names if re.match(r"(torch|dist)(\.\w+)*\._[a-zA-Z]", name)]
        assert bool(private) == (module.name == "_private_torch.py"), (module, private)
