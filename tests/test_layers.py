"""What a user of each crate has to build."""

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
