"""`gradwire run`, from the point where the command hands over to Python."""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import gradwire
import pytest

PACKAGE = Path(gradwire.__file__).parent
BOOT = PACKAGE / "_run/boot"


def under_run(*arguments, python=sys.executable, path=None, **variables):
    """Starts Python as the command does."""
    path = os.environ.get("PYTHONPATH", "") if path is None else path
    paths = os.pathsep.join(filter(None, [str(BOOT), str(path)]))
    variables = {"PYTHONPATH": paths, "GRADWIRE_RUN": str(BOOT), **variables}
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"} | variables
    done = subprocess.run(
        [python, *arguments], env=variables, text=True, capture_output=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    """What was printed during each job of unedited.py."""
    notice = tmp_path_factory.mktemp("run") / "notice"
    notice.touch()
    done = under_run(Path(__file__).with_name("unedited.py"), GRADWIRE_RUN_NOTICE=str(notice))
    assert not notice.exists() and not done.stdout
    return dict(each.split("\n", 1) for each in done.stderr.split("== ")[1:])


def row(text, name):
    return float(re.search(rf"^{name}  +([\d.]+)", text, re.MULTILINE)[1])


@pytest.mark.parametrize(
    ("job", "layout"),
    [
        ("ddp", "DDP"),
        ("compiled", "DDP"),
        ("never_destroyed", "DDP"),
        ("fsdp2", "FSDP2"),
        ("hsdp", "HSDP"),
    ],
)
def test_one_line_names_each_model_and_one_report_ends_the_job(said, job, layout):
    line = f"gradwire: compressing Net ({layout}, 131,584 trained parameters) between 2 ranks on 2"
    assert said[job].count(line) == said[job].count("gradwire: the bytes of all 2 ranks") == 1
    assert row(said[job], "step") == 4 and row(said[job], "rot4") > 99


def test_equal_weights_and_unchanged_buffers_are_not_sent_and_count_as_saved(said):
    gradients, mask = 4 * 131_584, 4 * 256 * 256
    plain = (gradients + mask) + 4 * (2 * gradients + mask)
    assert row(said["ddp"], "and not compressed") == 0
    assert row(said["ddp"], "ratio on the link") == pytest.approx(plain / gradients, rel=0.1)


def test_weights_that_differ_are_sent_and_named_and_the_optimizer_is_found(said):
    text = said["unseeded_adagrad"]
    assert row(text, "and not compressed") == 0.5 and "Seed all ranks alike" in text
    assert row(text, "rot8") > 99 and "for Adagrad" in text


@pytest.mark.parametrize(
    ("job", "why"),
    [
        ("hooked", "it has a communication hook already"),
        ("hooked_by_pytorch", "it has a communication hook already"),
        ("compressed_by_hand", "it has a communication hook already"),
        ("pipeline", "it has no replica or shard on another rank"),
        ("no_model", "no model under DistributedDataParallel or fully_shard"),
        ("alone", "the job has only one rank"),
    ],
)
def test_it_says_why_it_compressed_nothing(said, job, why):
    assert said[job].count(f"gradwire: compressed nothing: {why}") == 1
    assert "compressing" not in said[job]


def test_zeros_weights_are_compressed_too(said):
    assert row(said["zero"], "and not compressed") == 0 and row(said["zero"], "rot4") > 99


def test_a_hook_that_comes_later_takes_over(said):
    assert "leaving Net alone: it has a communication hook" in said["hooked_later"]
    assert row(said["hooked_later"], "step") == 2


def test_a_job_that_gains_nothing_is_told_so_and_why(said):
    assert row(said["pipeline"], "ratio on the link") == 1
    assert row(said["pipeline"], "and not compressed") == pytest.approx(4.2, abs=0.1)
    assert "pipeline stages" in said["pipeline"]


SEEN = "import sys; print(sys.path, 'gradwire' in sys.modules, 'torch' in sys.modules)"


def test_another_python_process_sees_no_difference():
    plain = subprocess.check_output([sys.executable, "-c", SEEN], text=True)
    assert under_run("-c", SEEN).stdout == plain and plain.endswith("False False\n")


def test_the_users_own_sitecustomize_runs_and_its_errors_show(tmp_path):
    code = "import sitecustomize; print(sitecustomize.mine)"
    (tmp_path / "sitecustomize.py").write_text("print('ran'); mine = 1")
    assert under_run("-B", "-c", code, path=tmp_path).stdout == "ran\n1\n"
    (tmp_path / "sitecustomize.py").write_text("import something_missing")
    assert "something_missing" in under_run("-c", "", path=tmp_path).stderr


def test_a_launch_script_may_replace_the_python_path(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "gradwire-run.pth").write_bytes(PACKAGE.with_name("gradwire-run.pth").read_bytes())
    code = "import sys; print(type(sys.meta_path[0]).__module__)"
    python = tmp_path / "bin/python"
    assert under_run("-c", code, python=python, PYTHONPATH=".").stdout == "sitecustomize\n"
    assert subprocess.check_output([python, "-c", code], text=True) == "builtins\n"


@pytest.mark.parametrize("job_begins", [False, True])
def test_the_watcher_gives_notice_only_if_no_job_began(tmp_path, job_begins):
    (notice := tmp_path / "notice").write_text("no job")
    command, pipe = [sys.executable, "-I", "-S", PACKAGE / "_run/watch.py", notice], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stderr=pipe, text=True) as watcher:
        assert watcher.wait() == 0 and notice.exists()
        # It ends with either, so it holds no output of a job's open.
        notice.unlink() if job_begins else watcher.stdin.close()
        assert watcher.stderr.read() == "no job" * (not job_begins) and not notice.exists()
