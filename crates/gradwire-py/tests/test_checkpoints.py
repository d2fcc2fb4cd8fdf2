"""Checkpoints as jobs really make them, and those of earlier releases."""

import io
import math
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import released
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gradwire.torch import State, all_reduce
from ranks import DEVICE
from support import (
    SHAPES,
    Probe,
    assert_error,
    assert_same_on_all_ranks,
    backward,
    flat,
    gradients,
    mean_gradients,
    noise,
    place_on,
    reloaded,
    subgroup,
    wrap,
)

pytestmark = pytest.mark.ranks(size=4)


def fixture(name="states-0.1.0.pt"):
    return torch.load(Path(__file__).parent / "data" / name, weights_only=True)


def unpickled(old):
    return torch.load(io.BytesIO(old["pickled"].numpy().tobytes()), weights_only=False)


def owed(states):
    """For each shape, the sum of all ranks' residuals of each kind."""
    totals = {}
    for state in states:
        for (kept,) in state["residuals"].values():
            for each in kept.values():
                for kind, start, values in each["parts"]:
                    key = (*each["shape"], kind)
                    total = totals.setdefault(key, torch.zeros(math.prod(each["shape"])))
                    total[start : start + len(values)] += values
    return {key: total for key, total in totals.items() if total.any()}


def everyones(saved):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, saved)
    return states


@pytest.mark.parametrize("setting", [0, 1])
def test_a_run_of_format_1_opens_whole_and_goes_on_with_two_levels(setting):
    place_on("aabb")
    old = fixture()["states"][setting]
    state, twin = State(**released.SETTINGS[setting]), State(**released.SETTINGS[setting])
    state.load_state_dict(old[dist.get_rank()])
    twin.load_state_dict(reloaded(state.state_dict()))
    own = old[dist.get_rank()]
    assert (twin.step, twin.bytes_sent) == (own["step"], own["bytes_sent"]) and twin.step == 4
    results = [released.take_step(wrap(Probe(released.SHAPES), s), s, 2) for s in (state, twin)]
    assert torch.equal(*results) and state.levels == "auto"
    assert_error(results[0], fixture()["results"][setting], below=[0.05, 0.6][setting])


def test_what_a_run_of_format_1_owes_is_sent_also_if_the_model_has_frozen_parameters():
    place_on("aabb")
    old = fixture()["states"][1]
    state = State("rot8", error_feedback=True)
    state.load_state_dict(old[dist.get_rank()])
    probe = Probe([*released.SHAPES, (7,)])
    probe.weights[3].requires_grad_(False)
    # Gradients that cancel over the ranks leave the residuals alone in the mean.
    inputs = [30 * noise(shape, 0) * (-1) ** dist.get_rank() for shape in [*released.SHAPES, (7,)]]
    result = backward(wrap(probe, state), inputs)[0].flatten().cpu()
    debts = [each["residuals"]["parameter 2"] for each in old]
    # Two hosts encode no mean, so only the senders' residuals still have a use.
    assert_error(result, sum(each["sender"] for each in debts) / 4, below=0.01)


def test_format_1_also_opens_from_a_pickle_and_from_a_distributed_checkpoint(tmp_path):
    place_on("aabb")
    old, loaded, plain = fixture(), State(), State()
    dcp.save({"hook": old["states"][0][0]}, checkpoint_id=tmp_path)
    dcp.load({"hook": loaded}, checkpoint_id=tmp_path)
    plain.load_state_dict(old["states"][0][0])
    jobs = [unpickled(old), (Probe(released.SHAPES), loaded), (Probe(released.SHAPES), plain)]
    first, *others = (released.take_step(wrap(probe, state), state, 2) for probe, state in jobs)
    assert all(torch.equal(first, other) for other in others) and loaded.step == 6


def test_a_run_of_format_2_opens_whole_also_from_a_distributed_checkpoint(tmp_path):
    place_on("aabb")
    old, results = fixture("states-format-2.pt"), []
    dcp.save({"hook": old["states"][dist.get_rank()]}, checkpoint_id=tmp_path)
    for is_distributed in False, True:
        model, state = released.second_job()
        if is_distributed:
            dcp.load({"hook": state}, checkpoint_id=tmp_path)
        else:
            state.load_state_dict(old["states"][dist.get_rank()])
        now, then = owed(everyones(state.state_dict())), owed(old["states"])
        assert now.keys() == then.keys() >= {(32, 130, 0), (80, 64, 0)}
        assert all(torch.equal(now[key], then[key]) for key in then)
        results.append(released.take_step(model, state, 2, released.SECOND_SHAPES))
        assert state.step == 6 and "exact" not in state.report().settings["weights.0"]
    assert torch.equal(*results)
    assert_error(results[0], old["result"], below=0.03)


def test_a_pickle_of_format_2_keeps_its_settings():
    place_on("aabb")
    # The pickle is the first rank's.
    with pytest.warns(UserWarning, match="start at zero") if dist.get_rank() else nullcontext():
        probe, state = unpickled(fixture("states-format-2.pt"))
    released.take_step(wrap(probe, state), state, 2, released.SECOND_SHAPES)
    chosen = state.report().settings
    assert (chosen["weights.0"], chosen["weights.2"]) == ("rot5 with error feedback", "rot8")
    assert state.step == 6 and state.state_dict()["seed"] == 5


def test_a_flat_run_can_move_to_two_levels_with_what_it_owes():
    place_on("aabb")
    state, total = State("cntk2", levels="flat"), 0
    model = wrap(Probe(SHAPES), state)
    for step in range(16):
        if step == 8:
            state.levels, before = "auto", state.bytes_inside_host
        total += flat(backward(model, gradients(0))) / 16
    assert state.bytes_inside_host > 5 * before
    assert_error(total, flat(mean_gradients(0, range(4))), below=0.03)


@pytest.mark.parametrize("hosts", ["aaaa", "aabb", "abcb"])
def test_a_distributed_checkpoint_brings_back_every_ranks_residuals(hosts, tmp_path):
    place_on(hosts)
    state, resumed = State("cntk1"), State("cntk1")
    model = wrap(Probe(SHAPES), state)
    for step in range(3):
        backward(model, gradients(step))
    dcp.save({"hook": state}, checkpoint_id=tmp_path)
    dcp.load({"hook": resumed}, checkpoint_id=tmp_path)
    twin = wrap(Probe(SHAPES), resumed)
    for step in range(3, 6):
        assert torch.equal(*(flat(backward(each, gradients(step))) for each in (model, twin)))


@pytest.mark.parametrize("members", [(0, 1, 2, 3), (0, 1, 2), (1, 3)], ids=str)
def test_a_checkpoint_of_rank_0_alone_loads_at_any_size_with_one_warning(members):
    state = State("cntk4")
    backward(wrap(Probe(SHAPES), state), gradients(0))
    files = [io.BytesIO()]
    torch.save(state.state_dict(), files[0])
    dist.broadcast_object_list(files)
    group = subgroup(*members)
    if dist.get_rank() not in members:
        return
    resumed = State("cntk4", group)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resumed.load_state_dict(torch.load(io.BytesIO(files[0].getvalue()), weights_only=True))
        model = wrap(Probe(SHAPES), resumed, process_group=group)
        results = [flat(backward(model, gradients(step))) for step in (1, 2)]
    lacks_nothing = dist.get_rank() == 0 and len(members) == 4
    assert sum("start at zero" in str(each.message) for each in caught) == 1 - lacks_nothing
    assert resumed.step == 3
    assert_error(results[1], flat(mean_gradients(2, members)), below=0.1)
    assert_same_on_all_ranks(results[1], group)


def test_a_run_that_unfroze_parameters_resumes_bit_for_bit():
    probe, state = Probe(SHAPES).to(DEVICE), State("rot2", error_feedback=True)
    probe.weights[5].requires_grad_(False)
    backward(wrap(probe, state), gradients(0))
    probe.weights[5].requires_grad_(True)
    model = wrap(probe, state)
    backward(model, gradients(1))
    resumed = State("rot2", error_feedback=True)
    resumed.load_state_dict(state.state_dict())
    twin = wrap(Probe(SHAPES), resumed)
    assert torch.equal(*(flat(backward(each, gradients(2))) for each in (model, twin)))


def test_a_direct_call_after_a_pass_whose_last_bucket_was_skipped_resumes_bit_for_bit():
    state, resumed = State(), State()
    options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    model = wrap(Probe(SHAPES), state, **options)
    backward(model, [None, *gradients(0)[1:]])
    resumed.load_state_dict(state.state_dict())
    results = [noise(9000, dist.get_rank()) for _ in range(2)]
    for each, values in zip((state, resumed), results, strict=True):
        all_reduce(values, each)
    assert torch.equal(*results) and state.step == resumed.step == 2


def test_a_distributed_checkpoint_of_fewer_ranks_loads_in_part_with_one_warning(tmp_path):
    pair = subgroup(0, 1)
    if dist.get_rank() < 2:
        state = State("cntk4", pair)
        all_reduce(noise(9000, dist.get_rank()), state, name="x")
        dcp.save({"hook": state}, checkpoint_id=tmp_path, process_group=pair)
    dist.barrier()
    resumed, values = State("cntk4"), noise(9000, 0)
    with pytest.warns(UserWarning, match="start at zero") as caught:
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load({"hook": resumed}, checkpoint_id=tmp_path, planner=planner)
        all_reduce(values, resumed, name="x")
    assert sum("start at zero" in str(each.message) for each in caught) == 1
    assert resumed.step == 2
    assert_error(values, noise(9000, 0), below=0.15)
