"""Builds the package with maturin, and adds the `gradwire` and `gpu-select` commands to its wheel.

Maturin puts either an extension module or programs into a wheel, and never both. The commands are
native programs, so they start without Python. GRADWIRE_BUILD_COMMANDS=0 leaves them out.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin

Settings = Mapping[str, Any] | None

build_sdist = maturin.build_sdist
build_editable = maturin.build_editable
prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = maturin.prepare_metadata_for_build_editable


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    if not shutil.which("cargo"):
        sys.exit("gradwire needs Rust's cargo to build from source; install Rust, or use a wheel")
    return ["wheel"]


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    commands = [] if os.environ.get("GRADWIRE_BUILD_COMMANDS") == "0" else build_commands()
    # With the same features, the extension module reuses all that was compiled for the commands.
    features = ["--features=commands"] if commands else []
    arguments = [*features, *maturin.get_maturin_pep517_args(config_settings)]
    name: str = maturin.build_wheel(
        wheel_directory, {"maturin.build-args": arguments}, metadata_directory
    )
    if commands:
        add_to_wheel(Path(wheel_directory, name), commands)
    return name


def build_commands() -> list[str]:
    """Returns the paths of the programs."""
    packages = [f"--package={name}" for name in ("gradwire-py", "gradwire", "gpu-select")]
    features = ["--no-default-features", "--features=gradwire-py/default,gradwire-py/commands"]
    messages = "--message-format=json-render-diagnostics"
    lines = subprocess.check_output(
        ["cargo", "build", "--release", "--bins", *packages, *features, messages], text=True
    ).splitlines()
    return [path for line in lines if (path := json.loads(line).get("executable"))]


def add_to_wheel(wheel: Path, commands: list[str]) -> None:
    """An installer copies what is in a wheel's `scripts` folder onto the PATH."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.check_call([sys.executable, "-m", "wheel", "unpack", "--dest", folder, wheel])
        (contents,) = Path(folder).iterdir()
        scripts = contents / f"{contents.name}.data/scripts"
        scripts.mkdir(parents=True)
        for command in commands:
            shutil.copy(command, scripts)
        subprocess.check_call([sys.executable, "-m", "wheel", "pack", "--dest", folder, contents])
        (packed,) = Path(folder).glob("*.whl")
        shutil.move(packed, wheel)
