"""Each documented way to install, outside the checkout: `cargo xtask installs`.

That builds the wheel and the source archive from the working tree. The rest uses the last commit.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
UUID = "GPU-00c0ffee-1234-5678-9abc-def012345678"
LICENCES = {"LICENSE-APACHE", "LICENSE-MIT"}
WHEEL, ARCHIVE = os.environ["TEST_WHEEL"], os.environ["TEST_SOURCE_ARCHIVE"]
INSTALLERS = Path(os.environ["TEST_INSTALLERS"])
ROUND_TRIP = "import gradwire as g, numpy; print(g.decode(g.encode(numpy.ones(4096))).mean())"
ABOUT_ONE = pytest.approx(1, abs=0.02)


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """A folder that holds a clone. The builds in it share their dependencies."""
    folder = tmp_path_factory.mktemp("outside")
    with pytest.MonkeyPatch.context() as patch:
        # The checkout's settings must not help.
        for name in ["PYO3_BUILD_EXTENSION_MODULE", "PYTHONPATH", "VIRTUAL_ENV", "LD_LIBRARY_PATH"]:
            patch.delenv(name, raising=False)
        patch.setenv("CARGO_TARGET_DIR", str(folder / "target"))
        run(folder, "git", "clone", "--quiet", ROOT, "gradwire")
        yield folder


def run(folder, *command, **variables):
    env = {**os.environ, **variables}
    return subprocess.check_output(command, cwd=folder, env=env, text=True)


def check_gradwire(command, folder):
    values = np.random.default_rng(0).normal(size=(64, 1024)).astype(np.float32)
    np.save(folder / "in.npy", values)
    run(folder, command, "pack", "in.npy", "packed", "--codec=rot4")
    run(folder, command, "unpack", "packed", "out.npy")
    assert (folder / "packed").stat().st_size < values.nbytes / 7
    assert np.mean((np.load(folder / "out.npy") - values) ** 2) < 0.013
    assert "rot4" in run(folder, command, "compare", "--timed-mib=1")


def check_gpu_select(command, folder, compiler="cc"):
    """It gives a job the one card of the crate's double of NVML."""
    double = ROOT / "crates/gpu-select/tests/support/double.c"
    flags = ["-shared", "-fPIC", "-DNVML", "-DPROCESS_API=3"]
    run(folder, compiler, *flags, "-olibnvidia-ml.so.1", double)
    card = f"{UUID}|NVIDIA H100|81920 81920 1 0 16896 9 0 0 0 0 -1 0 0 0 0 0"
    (folder / "cards").write_text(f"0 1\n{card}\n")
    machine = dict.fromkeys(["FAKE_MACHINE", "LD_LIBRARY_PATH"], str(folder))
    job = ["run", "--", "printenv", "CUDA_VISIBLE_DEVICES"]
    seen = run(folder, command, *job, GPU_SELECT_LOCK_DIR=str(folder / "locks"), **machine)
    assert seen.strip() == UUID


def check_commands(programs, folder):
    for name, check in ("gradwire", check_gradwire), ("gpu-select", check_gpu_select):
        # A native program, and not a script that would wait for Python to start.
        assert (programs / name).read_bytes().startswith(b"\x7fELF")
        check(programs / name, folder)


def path_without_compilers(folder):
    """A PATH that has only what the installers use to find out about the system."""
    (folder / "bare").mkdir()
    for name in ["sh", "uname"]:
        (folder / "bare" / name).symlink_to(shutil.which(name))
    return str(folder / "bare")


def check_python_package(requirement, folder, **variables):
    run(folder, sys.executable, "-m", "venv", "clean")
    python = folder / "clean/bin/python"
    run(folder, python, "-m", "pip", "install", "--quiet", requirement, **variables)
    check_commands(python.parent, folder)
    assert float(run(folder, python, "-c", ROUND_TRIP)) == ABOUT_ONE
    assert {path.name for path in folder.glob("clean/**/gradwire-*/licenses/*")} == LICENCES

    # PyTorch is lent only now, to spare its download.
    site = next(folder.glob("clean/lib/*/site-packages"))
    (site / "lent.pth").write_text(sysconfig.get_path("purelib"))
    torchrun = [python, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    example = ROOT / "crates/gradwire-py/examples/train.py"
    output = run(folder, *torchrun, *local, example, GLOO_SOCKET_IFNAME="lo")
    assert float(re.search(r"([\d.]+) times", output)[1]) > 7, output

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = f"--master-port={server.getsockname()[1]}"
    probe = [python.with_name("gradwire"), "probe", "--parameters=100k", "--step-time=1h"]
    output = run(folder, *torchrun[:4], port, "--no-python", *probe, GLOO_SOCKET_IFNAME="lo")
    assert output.splitlines()[-1].startswith("Use nothing"), output


def test_the_packed_crates(outside, tmp_path):
    """They run their documentation's programs, their examples and their commands."""
    metadata = run(ROOT, "cargo", "metadata", "--no-deps", "--format-version=1")
    crates = [crate for crate in json.loads(metadata)["packages"] if crate["publish"] is None]
    chosen = [f"--package={crate['name']}" for crate in crates]
    run(outside / "gradwire", "cargo", "package", "--locked", "--no-verify", *chosen)
    manifest = '[workspace]\nmembers = ["crates/*"]\nresolver = "3"\n'
    manifest += "[profile.dev]\nopt-level = 1\ndebug = false\n[patch.crates-io]\n"
    for crate in crates:
        stem = f"{crate['name']}-{crate['version']}"
        with tarfile.open(outside / f"target/package/{stem}.crate") as archive:
            archive.extractall(tmp_path / "crates", filter="data")
        assert {path.name for path in (tmp_path / "crates" / stem).iterdir()} > LICENCES
        manifest += f'{crate["name"]} = {{ path = "crates/{stem}" }}\n'
    (tmp_path / "Cargo.toml").write_text(manifest)

    run(tmp_path, "cargo", "test", "--workspace", "--doc")
    run(tmp_path, "cargo", "build", "--workspace", "--bins", "--examples")
    built = outside / "target/debug"
    run(tmp_path, built / "examples/pipeline")
    check_gradwire(built / "gradwire", tmp_path)
    check_gpu_select(built / "gpu-select", tmp_path)


@pytest.mark.parametrize(
    ("name", "check"), [("gradwire", check_gradwire), ("gpu-select", check_gpu_select)]
)
def test_cargo_install_from_git(outside, tmp_path, name, check):
    url = (outside / "gradwire").as_uri()
    run(tmp_path, "cargo", "install", "--locked", "--root=.", "--git", url, name)
    check(tmp_path / "bin" / name, tmp_path)


def test_pip_installs_the_wheel_without_a_compiler(outside, tmp_path):
    check_python_package(WHEEL, tmp_path, PATH=path_without_compilers(tmp_path))


@pytest.mark.parametrize("installer", ["pipx install", "uv tool install"])
def test_a_tool_installs_the_wheel_without_a_compiler(outside, tmp_path, installer):
    places = {
        "PATH": path_without_compilers(tmp_path),
        **dict.fromkeys(["PIPX_BIN_DIR", "UV_TOOL_BIN_DIR"], str(tmp_path / "bin")),
        **dict.fromkeys(["PIPX_HOME", "PIPX_MAN_DIR", "UV_TOOL_DIR"], str(tmp_path / "tools")),
        # uv then trusts the certificates that the system trusts, and not only its own list.
        "UV_SYSTEM_CERTS": "1",
    }
    program, *words = installer.split()
    run(tmp_path, INSTALLERS / program, *words, "--python", sys.executable, WHEEL, **places)
    check_commands(tmp_path / "bin", tmp_path)


def test_the_wheel_of_another_processor_under_emulation(outside, tmp_path):
    """QEMU_LD_PREFIX names a folder with that processor's libraries and Python."""
    platform = Path(WHEEL).stem.split("-")[-1]
    arch = platform.removeprefix("manylinux_2_28_")

    def emulated(program):
        script = tmp_path / program.name
        script.write_text(f'#!/bin/sh\nexec qemu-{arch} {shlex.quote(str(program))} "$@"\n')
        script.chmod(0o755)
        return script

    python = emulated(Path(os.environ["QEMU_LD_PREFIX"], "usr/bin/python3"))
    version = run(tmp_path, python, "--version").split()[1]
    wanted = [f"--platform={platform}", f"--python-version={version}", "--only-binary=:all:"]
    run(tmp_path, sys.executable, "-m", "pip", "install", "-q", "--target=site", *wanted, WHEEL)
    check_gradwire(emulated(tmp_path / "site/bin/gradwire"), tmp_path)
    check_gpu_select(emulated(tmp_path / "site/bin/gpu-select"), tmp_path, f"{arch}-linux-gnu-gcc")
    assert float(run(tmp_path, python, "-c", ROUND_TRIP, PYTHONPATH="site")) == ABOUT_ONE

    # Hosts of both kinds may be in one job, so a file from x86-64 must decode to the same bits.
    data = ROOT / "crates/gradwire/tests/data"
    run(tmp_path, "./gradwire", "unpack", data / "v1-packed.safetensors", "out.safetensors")
    unpacked = (tmp_path / "out.safetensors").read_bytes()
    assert unpacked == (data / "v1-unpacked.safetensors").read_bytes()


def test_pip_install_from_the_source_archive(outside, tmp_path):
    check_python_package(ARCHIVE, tmp_path)


def test_pip_install_from_git(outside, tmp_path):
    url = (outside / "gradwire").as_uri()
    check_python_package(f"git+{url}#subdirectory=crates/gradwire-py", tmp_path)
