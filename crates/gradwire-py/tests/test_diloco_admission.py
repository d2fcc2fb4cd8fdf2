"""Who gets into a job, who may begin its next round, and how much each site counts."""

import contextlib
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from gradwire._rendezvous import Key
from gradwire._rendezvous.board import Board
from gradwire._rendezvous.doors import Answer
from gradwire._rendezvous.roll import Caller, Roll, Times, next_members
from gradwire.torch import DiLoCo
from gradwire.torch._sites.admission import connect_to
from gradwire.torch._sites.line import Line
from gradwire.torch._sites.outer import Effort, factor_of, share_of
from rendezvous import SECRET, Job
from sites import weights
from test_diloco import PLAIN, drift, probe


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADWIRE_SECRET", SECRET)
    with Job(tmp_path) as job:
        yield job


@pytest.mark.parametrize("secret", ["", "another"])
def test_a_site_without_the_secret_is_refused(job, monkeypatch, secret):
    monkeypatch.setenv("GRADWIRE_SECRET", secret)
    model = torch.nn.Linear(2, 2)
    with pytest.raises(PermissionError, match="GRADWIRE_SECRET differs"):
        DiLoCo(model, torch.optim.SGD(model.parameters()), rendezvous=job.address)


def test_what_is_not_signed_for_its_place_and_this_server_is_not_read(job):
    board, roll = Board(job.address, 60), Roll("round", {"site": ("127.0.0.1", 1)}, {}, 0, {})
    assert board.replace(board.read()[1], roll) and board.read()[0] == roll
    board.put("address", b"genuine")
    plain = dist.TCPStore(*board.place)
    held = {key: plain.get(key) for key in ("address", "torch.rendezvous.gradwire")}
    plain.set("moved", held["address"])
    plain.set("changed", held["address"][:-1] + b"!")
    assert [*map(board.get, ["address", "moved", "changed"])] == [b"genuine", None, None]

    job.rendezvous.kill()
    job.rendezvous.join()
    job.start_rendezvous()
    board, plain = Board(job.address, 60), dist.TCPStore(*board.place)
    for key, value in held.items():
        plain.set(key, value)
    assert board.get("address") is None and not board.read()[0].members


def test_a_peer_that_gets_through_gloo_must_still_prove_the_secret(job):
    boards = [Board(job.address, 60) for _ in range(2)]
    for board in boards:
        board.read()
    # Its address is still signed, as if it had taken a real site's connection.
    boards[1].key = Key(b"a guess")
    with ThreadPoolExecutor() as pool:
        lines = [Line(torch.device("cpu")) for _ in boards]
        ends = [pool.submit(connect_to, lines[r], boards[r], "round", r, 2) for r in range(2)]
        with pytest.raises(PermissionError, match="does not have GRADWIRE_SECRET"):
            ends[0].result()


@pytest.mark.parametrize(
    ("address", "text"), [("0.0.0.0:0", "set GRADWIRE_SECRET"), ("29400", "named as HOST:PORT")]
)
def test_the_server_refuses_an_open_address_without_a_secret(address, text):
    command = [sys.executable, "-m", "gradwire._rendezvous", address]
    environment = {**os.environ, "GRADWIRE_SECRET": ""}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1 and text in ended.stderr and ended.stderr.count("\n") == 1


def test_the_server_listens_only_at_its_address(job):
    # This would fail if the server had taken the port on all addresses.
    with contextlib.closing(socket.socket()) as other:
        other.bind(("127.0.0.2", int(job.address.split(":")[1])))


def chosen(own, members, calling, quiet=0, gone="", apart=(), is_known=True):
    """Each letter is a site. `apart` has the pairs that cannot reach each other."""

    def reaches(a, b):
        return b not in gone and a + b not in apart and b + a not in apart

    doors = dict.fromkeys(members, ("", 0))
    everyone = {*members, *calling}
    callers = {a: Caller(("", 0), "job", {b: reaches(a, b) for b in everyone}) for a in calling}
    answers = {b: Answer.HERE if reaches(own, b) else Answer.SILENT for b in everyone - {own}}
    answers |= dict.fromkeys(gone, Answer.GONE)
    roll = Roll("round", doors if is_known else {}, {}, 0, callers)
    return "".join(sorted(next_members(roll, own, doors, answers, quiet, Times(60))))


def test_members_wait_only_for_sites_that_answer():
    assert chosen("a", "abc", "ab", quiet=1000) == ""
    assert chosen("a", "abc", "a", gone="bc") == "a"
    assert chosen("a", "abc", "abn", gone="c") == "abn"
    assert chosen("a", "abc", "abcn", apart=["nc"]) == "abc"


def test_the_larger_side_of_a_partition_goes_first():
    apart = ["ac", "bc"]
    assert chosen("a", "abc", "abc", apart=apart) == "ab"
    assert [chosen("c", "abc", "abc", quiet, apart=apart) for quiet in (3, 4)] == ["", "c"]


def test_others_take_over_only_once_the_members_must_have_stopped():
    for stranger in {"members": "ab"}, {"members": "abn", "is_known": False}:
        cut_off = {"own": "n", "calling": "n", "apart": ["na", "nb"], **stranger}
        assert [chosen(**cut_off, quiet=quiet) for quiet in (59, 60)] == ["", "n"]
        assert chosen(**cut_off, quiet=2, gone="ab") == "n"


def test_a_site_counts_by_its_work_and_up_to_four_times_the_median():
    def factors(*efforts):
        efforts = [Effort(*each) for each in efforts]
        return pytest.approx([factor_of(each, efforts) for each in efforts])

    assert factors((30, 1, 3), (10, 1, 1)) == [1.5, 0.5]
    assert factors((30, 1, 1), (30, 3, 1)) == [0.5, 1.5]
    assert factors((30, 1, 1), (30, 1, 2), (30, 1, 800)) == [1, 1, 0.01]
    assert factors((30, 1, 1), (30, 1, float("inf"))) == [1, 0]
    # A site that has done little or nothing sets no limit for the others.
    assert factors((29, 1, 29), (1, 1, 1)) == [29 / 15, 1 / 15]
    assert factors((30, 1, 5), (30, 1, 0)) == [1, 1]
    assert [share_of([Effort(steps, 1, 1)], 30) for steps in (0, 30, 120, 480)] == [1, 1, 1, 0.25]


@pytest.mark.ranks
def test_a_fixed_group_weighs_and_limits_its_sites_too():
    model, optimizer, sites = probe([(5,)], every=10, outer_lr=1, outer_momentum=0, **PLAIN)
    drift(model, optimizer, [4, 0, 1][dist.get_rank()])
    sites.synchronize()
    assert weights(model).tolist() == pytest.approx([-(4 * 4 + 1 * 3) / 5] * 5)
    optimizer.param_groups[0]["lr"] = 1e30 if dist.get_rank() == 2 else 1
    drift(model, optimizer, 6)
    assert weights(model).tolist() == pytest.approx([-3.8 - (6 + 12) / 3] * 5)
    assert sites.members == 3
