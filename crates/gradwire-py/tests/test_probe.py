"""`gradwire probe`, from the point where the command hands over to Python."""

import inspect
import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gradwire._probe import Settings, cluster, model, report, stopwatch, survey
from gradwire._probe.__main__ import main
from gradwire._probe.launcher import Seat, find_seat
from gradwire._probe.model import Cost, Link, Survey
from gradwire.torch import DiLoCo
from ranks import DEVICE, PATIENCE, context

DDP = ["ddp", "ddp-bf16", "ddp-gradwire"]
HSDP, FSDP2 = ["hsdp", "hsdp-gradwire"], ["fsdp2", "fsdp2-gradwire"]


def variables(text):
    return dict(pair.split("=") for pair in text.split())


SRUN = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_STEP_NODELIST=n[03-05,9]x,m"
MPIRUN = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=2"


@pytest.mark.parametrize(
    ("text", "seat"),
    [
        (SRUN, (5, 8, 1, "n03x", 29500)),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8 MASTER_PORT=9", (5, 8, 1, "n03x", 9)),
        (f"{SRUN} RANK=1 WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=a", (1, 2, 0, "a", 29500)),
        (f"{SRUN} {MPIRUN} MASTER_ADDR=a", (3, 4, 2, "a", 29500)),
        (f"{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=4", (3, 4, 2, "127.0.0.1", 29500)),
        (
            "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2",
            (1, 2, 1, "127.0.0.1", 29500),
        ),
    ],
)
def test_the_innermost_launcher_gives_the_seat(text, seat):
    assert find_seat(variables(text)) == seat


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "start it on two or more"),
        ("RANK=0 WORLD_SIZE=1", "start it on two or more"),
        ("RANK=-1 WORLD_SIZE=2", "RANK must be a whole number"),
        ("RANK=2 WORLD_SIZE=2", "RANK is 2, but WORLD_SIZE is only 2"),
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=70000", "MASTER_PORT must be"),
        (f"{SRUN} {MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=3", "set MASTER_ADDR"),
    ],
)
def test_a_wrong_start_is_named(text, cause):
    with pytest.raises(ValueError, match=cause):
        find_seat(variables(text))


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def join(rank, ranks, port, parameters=None, timeout=0.3):
    settings = Settings(parameters, None, "cpu", timeout, False)
    with cluster.join(Seat(rank, ranks, 0, "127.0.0.1", port), settings):
        pytest.fail("the ranks went on")


def test_missing_ranks_are_named_after_the_timeout(port):
    with pytest.raises(TimeoutError, match=r"after 0\.3 s waiting for rank 1, rank 2;"):
        join(0, 3, port)


def test_nccl_is_bound_to_the_gpu_of_the_local_rank(port):
    with (
        mock.patch.multiple(
            torch.cuda, is_available=lambda: True, device_count=lambda: 8, set_device=id
        ),
        mock.patch.object(dist, "init_process_group", side_effect=InterruptedError) as start,
        pytest.raises(InterruptedError),
        cluster.join(Seat(0, 1, 3, "127.0.0.1", port), Settings(None, None, "gpu", 60, False)),
    ):
        pass
    assert start.call_args.kwargs["device_id"] == torch.device("cuda", 3)


def test_a_missing_rank_0_is_an_error_too(port):
    with pytest.raises(RuntimeError, match=rf"looking for rank 0 at 127\.0\.0\.1:{port}"):
        join(1, 2, port)


def test_a_port_in_use_is_named():
    refusal = pytest.raises(RuntimeError, match=r"rank 0 cannot listen .* MASTER_PORT")
    with socket.create_server(("127.0.0.1", 0)) as server, refusal:
        join(0, 2, server.getsockname()[1])


def test_ranks_with_other_arguments_are_refused_also_on_a_store_that_was_used_before(monkeypatch):
    agent = dist.TCPStore("127.0.0.1", 0, None, True)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    with ThreadPoolExecutor(2) as pool:
        for rank in [pool.submit(join, rank, 2, agent.port, 1000 + rank, 60) for rank in (0, 1)]:
            with pytest.raises(ValueError, match="--parameters"):
                rank.result()
    with pytest.raises(TimeoutError, match="waiting for rank 1"):
        join(0, 2, agent.port)


@pytest.mark.ranks(size=4)
@pytest.mark.parametrize(
    ("host_of", "counts", "ways"),
    [
        ([0, 1, 0, 1], [2, 2], [*DDP, *HSDP, *FSDP2, "diloco"]),
        ([0, 0, 0, 1], [3, 1], [*DDP, *FSDP2, "diloco"]),
    ],
)
def test_every_rank_measures_the_same_for_each_way_that_its_hosts_allow(host_of, counts, ways):
    os.environ["GRADWIRE_HOST"] = str(host_of[dist.get_rank()])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stopwatch, "MOST_VALUES", 2**12)
        patch.setattr(stopwatch, "RUNS", 1)
        found = survey.measure(cluster.Cluster(torch.device(DEVICE), host_of, PATIENCE), None)
    assert (found.ranks_on_hosts, list(found.costs)) == (counts, ways)
    assert found.inside_host and found.between_hosts and found.site
    everyone = [None] * 4
    dist.all_gather_object(everyone, found)
    assert everyone == [found] * 4


def run_as_the_command_would(environment, printed):
    """Its output, and its errors too, go to the file `printed`."""
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    stopwatch.MOST_VALUES, stopwatch.RUNS = 2**14, 1
    with printed.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    settings = Settings(10_000, 1000.0, "cpu", PATIENCE.total_seconds(), True)
    sys.argv[1:] = [json.dumps(settings._asdict())]
    main()


def run_ranks(environments, folder):
    """Returns each rank's exit status and all that it printed."""
    files = [folder / str(rank) for rank in range(len(environments))]
    ranks = [
        context.Process(target=run_as_the_command_would, args=each, daemon=True)
        for each in zip(environments, files, strict=True)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(PATIENCE.total_seconds())
    return [(rank.exitcode, file.read_text()) for rank, file in zip(ranks, files, strict=True)]


def test_a_failure_is_one_line_and_status_1(tmp_path):
    ((status, printed),) = run_ranks([variables("RANK=2 WORLD_SIZE=2")], tmp_path)
    assert (status, printed) == (1, "gradwire: RANK is 2, but WORLD_SIZE is only 2\n")


def test_rank_0_alone_prints_the_json(port, tmp_path):
    shared = f"WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"
    first, second = run_ranks([variables(f"RANK={rank} {shared}") for rank in (0, 1)], tmp_path)
    assert (first[0], second) == (0, (0, "")), first[1]
    result = json.loads(first[1])
    assert [way["name"] for way in result["ways"]] == [*DDP, *FSDP2]
    assert result["links"]["between_hosts"] is None
    assert result["recommendation"]["text"].startswith("Use nothing")
    assert list(result) == [
        *["version", "device", "ranks_on_hosts", "parameters", "step_time_seconds"],
        *["links", "ways", "recommendation"],
    ]
    assert result["device"] == {"kind": "cpu", "backend": "gloo"}
    assert list(result["links"]["inside_host"]) == ["gbit_per_s", "latency_seconds"]
    keys = ["name", "seconds_per_billion_parameters", "overlap", "fits", "step_seconds"]
    assert list(result["ways"][0]) == keys
    assert list(result["recommendation"]) == ["way", "text"]


def pretend_stopwatch():
    """Its work takes no time, and returns the seconds that it pretends to take."""
    watch = object.__new__(stopwatch.Stopwatch)
    watch.cluster = SimpleNamespace(ranks=3, device="cpu")
    watch.once, watch.most_values = lambda work: work(), stopwatch.MOST_VALUES
    return watch


@pytest.mark.parametrize(("latency", "gbit"), [(1e-4, 0.01), (1e-4, 1), (0.2, 0.1), (1e-5, 400)])
def test_a_sample_outweighs_the_latency_and_still_ends_soon(latency, gbit):
    def work_on(values):
        return lambda: latency + 32 * values.numel() / gbit / 1e9

    work, values = pretend_stopwatch().sample(work_on, None)
    assert 10 * latency <= work() < max(0.5, 20 * latency)
    assert values % (3 * stopwatch.COLUMNS) == 0


@pytest.mark.parametrize(("both", "share"), [(0.9, 1), (1, 1), (1.75, 0.25), (2, 0), (2.2, 0)])
def test_overlap_is_the_share_of_time_that_running_side_by_side_saves(both, share):
    watch = pretend_stopwatch()
    watch.product_seconds, watch._compute_beside = 0.125, lambda work, products: both
    assert watch.overlap(None, 1.0) == share


def two_hosts(gbit, ranks_each=8, overlap=1.0):
    """Hosts of 80 GB GPUs, whose traffic costs only its bytes on the link between them."""
    bytes_each = [4, 2, 0.5, 4, 0.5, 3, 1.27, 0.25]
    ways = zip([*DDP, *HSDP, *FSDP2, "diloco"], bytes_each, strict=True)
    costs = {way: Cost(8 * size / gbit / 1e9, overlap) for way, size in ways}
    links = Link(2000, 1e-5), Link(gbit, 1e-4)
    return Survey("gpu", "nccl", [ranks_each] * 2, 80 * 10**9, *links, costs, Cost(1e-11, 1))


@pytest.mark.parametrize(
    ("gbit", "parameters", "step_time", "way"),
    [
        (400, 10**9, 1, "ddp"),
        (50, 10**9, 1, "ddp-bf16"),
        (10, 10**9, 1, "ddp-gradwire"),
        (0.1, 10**9, 1, "diloco"),
        (0.1, 10**6, 100, "ddp"),
        (400, 7 * 10**9, 5, "hsdp"),
        (0.1, 7 * 10**9, 5, "hsdp-gradwire"),
        (10, 70 * 10**9, 5, "fsdp2-gradwire"),
    ],
)
def test_it_recommends_the_simplest_way_that_fits_and_is_fast(gbit, parameters, step_time, way):
    result = report.as_json(two_hosts(gbit), parameters, step_time)
    assert result["recommendation"]["way"] == way
    last = report.as_text(result).splitlines()[-1]
    assert last.startswith(report.ADVICE[way])
    assert "more memory" not in last


def test_it_says_when_a_model_fits_nowhere():
    text = report.as_text(report.as_json(two_hosts(10), 10**12, 5))
    assert text.count("does not fit in memory") == 8
    assert text.endswith("needs more memory than these ranks have.")


def test_traffic_hides_only_as_far_as_the_window_the_last_share_and_the_overlap_allow():
    def step(way, computing, overlap):
        return model.step_seconds(two_hosts(8, overlap=overlap), way, 10**9, computing)

    assert step("ddp", 2, overlap=0) == pytest.approx(2 + 4)
    assert step("ddp", 2, overlap=1) == pytest.approx(2 + 4 - 1)
    assert step("ddp", 100, overlap=1) == pytest.approx(100 + 1)
    assert step("diloco", 2, overlap=1) == pytest.approx(2 + 0.01 / 4)
    assert step("diloco", 2, overlap=0) == pytest.approx(2 + 0.01 / 4 + 0.25 / 20)


def test_it_assumes_the_period_that_diloco_has_by_default():
    assert inspect.signature(DiLoCo).parameters["every"].default == model.DILOCO_EVERY


def test_without_a_step_time_it_gives_the_one_where_the_advice_changes():
    hosts = two_hosts(10)
    limit = model.longest_step_that_gains(hosts, "ddp", 10**9)
    assert model.choose(hosts, "ddp", 10**9, limit) == "ddp-gradwire"
    assert model.choose(hosts, "ddp", 10**9, 1.03 * limit) == "ddp-bf16"
    text = report.as_text(report.as_json(hosts, None, None))
    assert f"under {report.duration(limit)} for each billion parameters" in text

    no_gain = hosts._replace(costs=dict.fromkeys(DDP, Cost(1e-9, 1)))
    assert report.as_json(no_gain, None, None)["recommendation"]["way"] == "ddp"
    only_bf16_gains = no_gain._replace(costs=no_gain.costs | {"ddp-bf16": Cost(5e-10, 1)})
    advice = report.as_json(only_bf16_gains, None, None)["recommendation"]
    assert advice["way"] is None and advice["text"].startswith("Use nothing from gradwire")
