"""The hook under real DDP."""

import contextlib
import copy
import gc
import inspect
import os
import threading
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from gradwire.torch import State, all_reduce, hook
from gradwire.torch._training import told
from ranks import BACKEND, DEVICE, Ranks
from support import (
    FLOATS,
    SHAPES,
    Probe,
    assert_error,
    assert_same_on_all_ranks,
    backward,
    flat,
    gradients,
    mean_gradients,
    needs_nccl,
    noise,
    place_on,
    subgroup,
    wrap,
)
from torch.nn.parallel import DistributedDataParallel

on_ranks = pytest.mark.ranks


@on_ranks
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gradients_are_the_mean_and_the_same_on_all_ranks(dtype):
    state = State()
    model = wrap(Probe(SHAPES).to(dtype), state)
    for step in range(3):
        result = flat(backward(model, gradients(step)))
        assert_error(result, flat(mean_gradients(step)), below=0.03, above=0.015)
        assert_same_on_all_ranks(result)
    assert state.step == 3
    assert 1 + state.bytes_saved / state.bytes_sent > 1.5 * dtype.itemsize


@on_ranks
def test_warm_up_steps_are_exact():
    model = wrap(Probe(SHAPES), State("cntk1", warmup_steps=2))
    for step, bounds in enumerate([(1e-13,), (1e-13,), (1, 0.1)]):
        assert_error(flat(backward(model, gradients(step))), flat(mean_gradients(step)), *bounds)


@on_ranks
def test_a_rule_gives_parameters_their_own_codecs():
    for as_function in [False, True]:
        probe = Probe(SHAPES).to(DEVICE)
        codecs = {probe.weights[0]: "rot8", probe.weights[2]: "exact"}
        model = wrap(probe, State(rule=codecs.get if as_function else codecs))
        result, mean = backward(model, gradients(0)), mean_gradients(0)
        assert_error(result[0], mean[0], below=3e-4, above=1e-4)
        assert_error(result[2], mean[2], below=1e-13)
        assert_error(result[5], mean[5], below=0.03, above=0.015)
    whole = Probe(SHAPES).to(DEVICE)
    result = backward(wrap(whole, State(rule={whole.weights: "rot8"})), gradients(0))
    assert_error(flat(result), flat(mean), below=3e-4)


@on_ranks
@pytest.mark.parametrize("codec", ["rot4", "cntk4"])
def test_grad_scaler_skips_a_real_overflow_on_every_rank(codec):
    torch.manual_seed(0)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024.0)
    model = wrap(torch.nn.Linear(128, 64, bias=False), State(codec, scaler=scaler))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        overflows = step == 1
        batch = noise((4, 128), dist.get_rank(), step)
        if overflows and dist.get_rank() == 2:
            batch *= 1000
        before = model.module.weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = model(batch).float().sum()
        assert loss.isfinite()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        weight = model.module.weight.detach()
        assert torch.equal(weight, before) == overflows
        assert weight.isfinite().all()
        assert scaler.get_scale() == (1024 if step == 0 else 512)
        assert_same_on_all_ranks(weight)


@on_ranks
def test_ddp_on_a_subgroup():
    pair = subgroup(0, 2)
    place_on("abc")
    if dist.get_rank() != 1:
        model = wrap(Probe(SHAPES), State(process_group=pair), process_group=pair)
        for step in range(2):
            result = backward(model, gradients(step))
            assert_error(flat(result), flat(mean_gradients(step, (0, 2))), below=0.03)


@on_ranks
def test_a_default_state_follows_the_group_of_its_ddp():
    groups = [subgroup(0, 2), subgroup(1)]
    members = (1,) if dist.get_rank() == 1 else (0, 2)
    place_on("abc")
    model = wrap(Probe(SHAPES), State(), process_group=groups[dist.get_rank() % 2])
    for step in range(2):
        result = backward(model, gradients(step))
        assert_error(flat(result), flat(mean_gradients(step, members)), below=0.0125)


@on_ranks
def test_a_hook_that_cannot_tell_its_group_does_not_guess():
    pair, state = subgroup(0, 2), State()
    probe = Probe(SHAPES).to(DEVICE)
    for_all = DistributedDataParallel(probe)
    if dist.get_rank() != 1:
        # Neither DDP holds the state.
        model = wrap(probe, None, lambda _, bucket: hook(state, bucket), process_group=pair)
        with pytest.raises(ValueError, match=r"State\(process_group="):
            backward(model, gradients(0))
    del for_all


@on_ranks
def test_a_ddp_from_before_the_import_is_served_only_if_its_group_is_certain():
    for groups in 1, 2:
        model = wrap(Probe(SHAPES), State())
        del told.ddps[model]
        refusal = pytest.raises(ValueError, match="cannot tell which process group")
        with (
            mock.patch.object(told, "groups_at_import", groups),
            refusal if groups == 2 else contextlib.nullcontext(),
        ):
            assert_error(flat(backward(model, gradients(0))), flat(mean_gradients(0)), below=0.03)


@on_ranks
@pytest.mark.skipif(
    "bucket_cap_mb_list" not in inspect.signature(DistributedDataParallel).parameters,
    reason="this PyTorch has one bucket in the first step",
)
def test_a_static_graph_with_several_first_buckets_counts_one_step_a_pass():
    state, options = State(warmup_steps=2), {"bucket_cap_mb": None, "bucket_cap_mb_list": [1, 1, 1]}
    shapes = [(600, 600)] * 3
    model = wrap(Probe(shapes), state, static_graph=True, **options)
    for step, bounds in enumerate([(1e-13,), (1e-13,), (0.03, 0.015)]):
        result = backward(model, gradients(step, shapes=shapes))
        assert_error(flat(result), flat(mean_gradients(step, shapes=shapes)), *bounds)
        assert state.step == step + 1


@on_ranks
def test_rebuilding_the_buckets_sends_only_the_residuals_that_change_ranks():
    state, sent = State("cntk1"), []
    model = wrap(Probe(SHAPES), state)
    for step in range(3):
        before = state.bytes_sent
        backward(model, gradients(step))
        sent.append(state.bytes_sent - before)
    # At most, a rank gives up all of its third of the owners' residuals.
    assert 0 < sent[1] - sent[2] <= 1.1 * flat(gradients(0)).nbytes / 3


@on_ranks
@needs_nccl
def test_a_model_that_moves_to_the_cpu_gets_a_new_plan():
    both = dist.new_group(backend="gloo")
    probe, state = Probe(SHAPES), State("cntk4", both)
    for step, device in enumerate(["cuda", "cpu", "cuda"]):
        model = DistributedDataParallel(probe.to(device), process_group=both)
        model.register_comm_hook(state, hook)
        result = backward(model, [x.to(device) for x in gradients(step)])
        assert_error(flat(result).cuda(), flat(mean_gradients(step)), below=0.1)
        del model
        gc.collect()


@on_ranks
def test_backward_raises_on_every_rank_if_codecs_differ():
    model = wrap(Probe(SHAPES), State("rot2" if dist.get_rank() == 1 else "rot4"))
    with pytest.raises(ValueError, match="ranks 0 and 1 disagree on the codecs"):
        backward(model, gradients(0))


@on_ranks
@pytest.mark.parametrize("codec", ["rot2", "cntk2"])
def test_results_do_not_depend_on_how_buckets_are_cut_or_rebuilt(codec):
    results, cuts = [], set()
    for options in [
        {"find_unused_parameters": True, "bucket_cap_mb": 25},
        {"find_unused_parameters": True},
        {},
        {"static_graph": True},
        {"bucket_cap_mb": 0.08},
    ]:
        sizes = []

        def watched(state, bucket, sizes=sizes):
            sizes.append(bucket.buffer().numel())
            return hook(state, bucket)

        model = wrap(Probe(SHAPES), State(codec), watched, **options)
        results.append(flat([flat(backward(model, gradients(step))) for step in range(4)]))
        cuts.add(tuple(sizes))
    assert len(cuts) >= 4
    assert all(torch.equal(result, results[0]) for result in results)


@on_ranks
def test_what_a_step_loses_is_sent_later():
    model = wrap(Probe(SHAPES), State("cntk2"))
    total = sum(flat(backward(model, gradients(0))) for _ in range(16))
    assert_error(total / 16, flat(mean_gradients(0)), below=0.03)


@on_ranks
def test_many_buckets_among_the_models_own_collectives():
    shapes = [(4096,)] * 24
    probe = Probe(shapes).to(DEVICE)
    for weight in list(probe.weights)[::5]:
        weight.register_hook(lambda _: dist.all_reduce(torch.ones(3, device=DEVICE)))
    model = wrap(probe, State(), bucket_cap_mb=0.01, find_unused_parameters=True)
    for step in range(3):
        result = backward(model, gradients(step, shapes=shapes))
        assert_error(flat(result), flat(mean_gradients(step, shapes=shapes)), below=0.03)


@on_ranks
@pytest.mark.parametrize("is_passed", [True, False])
def test_residuals_follow_the_loss_scale(is_passed):
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1.0)
    plain = wrap(Probe(SHAPES), State("cntk1"))
    scaled = wrap(Probe(SHAPES), State("cntk1", scaler=scaler if is_passed else None))
    for step, next_scale in enumerate([1024.0, 4.0, 64.0, 1.0]):
        scaled.zero_grad()
        scaler.scale(scaled(gradients(step))).backward()
        result = flat(p.grad for p in scaled.parameters()) / scaler.get_scale()
        assert torch.equal(result, flat(backward(plain, gradients(step))))
        scaler.update(next_scale)


@on_ranks
@pytest.mark.parametrize("codec", ["rot4", "cntk4"])
def test_small_and_zero_gradients_are_not_drowned_by_their_neighbours(codec):
    sizes = [1000, 1, 0, 1, 1000, 0]
    model = wrap(Probe(SHAPES), State(codec), bucket_cap_mb=25)
    for step in range(3):
        result = backward(model, [x * size for x, size in zip(gradients(step), sizes, strict=True)])
        assert_error(result[1], mean_gradients(step)[1], below=1e-13)
        assert_error(result[3], mean_gradients(step)[3], below=0.2)
        assert not result[2].any() and not result[5].any()


@on_ranks
@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_rows_that_no_rank_looked_up_stay_where_they_are_under_adam(hosts):
    place_on(hosts)
    for row_scales in True, False:
        torch.manual_seed(0)
        embedding = torch.nn.Embedding(128, 32, padding_idx=0)
        model = wrap(embedding, State(row_scales=row_scales))
        before, optimizer = embedding.weight.detach().clone(), torch.optim.Adam(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            tokens = torch.tensor([0, 1 + dist.get_rank(), 40 + step], device=DEVICE)
            model(tokens).square().sum().backward()
            optimizer.step()
        moved = (embedding.weight != before).any(dim=1).nonzero().flatten().tolist()
        assert (moved == [1, 2, 3, 40, 41, 42]) == row_scales


@on_ranks
@pytest.mark.parametrize("width", [1, 4, 7])
def test_unused_rows_of_a_narrow_table_get_no_gradient(width):
    model = wrap(torch.nn.Embedding(8192, width), State())
    tokens = torch.arange(dist.get_rank(), 8192, 100, device=DEVICE)
    model(tokens).square().sum().backward()
    used = model.module.weight.grad.any(dim=1).nonzero().flatten()
    assert used.tolist() == [row for row in range(8192) if row % 100 < 3]


@on_ranks
def test_no_sync_accumulates_and_sends_once():
    state = State()
    model = wrap(Probe(SHAPES), state)
    with model.no_sync():
        model(gradients(0)).backward()
    assert state.bytes_sent == 0
    model(gradients(1)).backward()
    expected = flat(mean_gradients(0)) + flat(mean_gradients(1))
    assert_error(flat(p.grad for p in model.parameters()), expected, below=0.03)
    assert state.step == 1


@on_ranks
@pytest.mark.parametrize("codec", ["rot4", "cntk8"])
def test_join_with_uneven_inputs(codec):
    state = State(codec)
    model = wrap(Probe(SHAPES), state)
    with model.join():
        for step in range(1 + dist.get_rank()):
            active = range(step, 3)
            expected = flat(mean_gradients(step, active)) * len(active) / 3
            assert_error(flat(backward(model, gradients(step))), expected, below=0.03)
    assert state.step == 3


@on_ranks
def test_a_join_that_divides_by_the_ranks_that_are_left_is_refused():
    model = wrap(Probe(SHAPES), State())
    with (
        pytest.raises(ValueError, match="divide_by_initial_world_size=True"),
        model.join(divide_by_initial_world_size=False),
    ):
        backward(model, gradients(0))


@on_ranks
@pytest.mark.parametrize("codec", ["rot4", "cntk4"])
def test_ranks_that_are_out_of_step_all_raise(codec):
    state = State(codec)
    model, saved = wrap(Probe(SHAPES), state, bucket_cap_mb=25), state.state_dict()
    for step in range(3):
        backward(model, gradients(step))
    if dist.get_rank() == 1:
        state._channel.progress.step = saved["step"]
    with pytest.raises((RuntimeError, ValueError), match="ranks 0 and 1 disagree on the step"):
        backward(model, gradients(3))
        # On NCCL the votes are counted later, so that no step waits for them.
        state.state_dict()


@on_ranks
def test_parameters_that_one_rank_or_none_uses():
    model = wrap(Probe(SHAPES), State(), find_unused_parameters=True)
    for step in range(2):
        inputs = gradients(step)
        inputs[0] = None
        if dist.get_rank() != 1:
            inputs[2] = None
        result = backward(model, inputs)
        assert result[0] is None
        assert_error(result[2], gradients(step, rank=1)[2] / 3, below=0.03)


@on_ranks
def test_bucket_views_and_channels_last():
    probe = Probe(SHAPES).to(memory_format=torch.channels_last)
    model = wrap(probe, State(), gradient_as_bucket_view=True)
    for step in range(3):
        result = backward(model, gradients(step))
        assert result[4].is_contiguous(memory_format=torch.channels_last)
        assert_error(result[4], mean_gradients(step)[4], below=0.035)


@on_ranks
@needs_nccl
def test_each_call_follows_its_own_stream_and_never_waits_for_the_gpu():
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    with torch.cuda.stream(streams[0]):
        model = wrap(Probe(SHAPES), State())
        for step in range(3):
            backward(model, gradients(step))
        inputs, late = gradients(3), torch.cuda.Event()
        model.zero_grad()
        loss = model(inputs)
        torch.cuda._sleep(2 * 10**9)
        late.record()
        loss.backward()
        assert not late.query()
        assert_error(flat(p.grad for p in model.parameters()), flat(mean_gradients(3)), below=0.03)
    state = State()
    for step in range(4):
        with torch.cuda.stream(streams[step % 2]):
            own = gradients(step)[0]
            torch.cuda._sleep(10**8)
            own *= 2
            future = all_reduce(own, state, async_op=step >= 2)
            assert_error(future.wait() if future else own, 2 * mean_gradients(step)[0], below=0.03)


@on_ranks
def test_the_backward_pass_neither_waits_for_a_bucket_nor_holds_it_up():
    futures, watching = [], False

    def watched(state, bucket):
        if watching and bucket.is_last():
            if dist.get_rank() == 0:
                # The other ranks have not begun, so nothing here can have waited for them.
                if DEVICE == "cuda":
                    torch.cuda.current_stream().synchronize()
                ranks.store.set("rank 0 is at its last bucket", "")
            # This would hang if the first bucket needed the last call to move on.
            futures[0].wait().cpu()
        futures.append(hook(state, bucket))
        return futures[-1]

    model = wrap(Probe(SHAPES), State(), watched)
    for step in range(3):
        backward(model, gradients(step))
    futures, watching = [], True
    model.zero_grad()
    loss = model(gradients(3))
    if dist.get_rank() != 0:
        ranks.store.wait(["rank 0 is at its last bucket"])
    loss.backward()
    assert len(futures) > 2
    assert_error(flat(p.grad for p in model.parameters()), flat(mean_gradients(3)), below=0.03)


@on_ranks
@pytest.mark.skipif(BACKEND == "nccl", reason="NCCL has no sparse all-reduce")
def test_a_sparse_gradient_is_averaged_exactly():
    model = wrap(torch.nn.Embedding(4, 2, sparse=True), State())
    model(torch.tensor([dist.get_rank()], device=DEVICE)).sum().mul(3).backward()
    assert model.module.weight.grad.to_dense().tolist() == [[1, 1]] * 3 + [[0, 0]]


@on_ranks
def test_a_complex_gradient_is_averaged():
    model = wrap(torch.nn.Linear(64, 64, bias=False, dtype=torch.complex64), State())
    model(
        torch.eye(64, dtype=torch.complex64, device=DEVICE) * dist.get_rank()
    ).real.sum().backward()
    result = torch.view_as_real(model.module.weight.grad)
    assert_error(result, torch.tensor([1.0, 0], device=DEVICE).expand_as(result), below=0.03)


@on_ranks
def test_a_copy_of_a_model_and_its_state_goes_on_alike():
    state = State("cntk1")
    model = wrap(Probe(SHAPES), state)
    backward(model, gradients(0))
    twin = wrap(*copy.deepcopy((model.module, state)))
    assert torch.equal(flat(backward(twin, gradients(1))), flat(backward(model, gradients(1))))


def outlive_the_group(folder):
    state, probe, rank = State(), Probe(SHAPES), dist.get_rank()
    backward(wrap(probe, state, find_unused_parameters=True), gradients(0))
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group(BACKEND, f"file://{folder}/store", rank=rank, world_size=2)
    result = backward(wrap(probe, state, find_unused_parameters=True), gradients(1))
    assert_error(flat(result), flat(mean_gradients(1, (0, 1))), below=0.03)


def test_a_state_outlives_its_process_group(tmp_path):
    with contextlib.closing(Ranks(2)) as pair:
        pair.run(outlive_the_group, folder=tmp_path)


def leave_in_mid_step():
    state = State()
    model = wrap(Probe(SHAPES), state)
    for step in range(3):
        backward(model, gradients(step))
    loss = model(gradients(3))
    dist.barrier()
    if dist.get_rank() == 1:
        threading.Timer(0.5, os._exit, [0]).start()
        return
    with pytest.raises(RuntimeError, match=r"(?i)connection"):
        loss.backward()


@pytest.mark.skipif(BACKEND == "nccl", reason="NCCL's watchdog ends the process")
def test_backward_raises_when_a_rank_dies():
    with contextlib.closing(Ranks(2)) as pair:
        pair.run(leave_in_mid_step)
