"""The frameworks' adapters with several models, several trials, and checkpoints of every kind."""

import gc
import os
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gradwire import _frameworks
from gradwire.torch import State, all_reduce, compress
from ranks import DEVICE, Ranks
from support import flat, noise
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


class Regression(nn.Linear):
    def __init__(self, width=128):
        torch.manual_seed(0)
        super().__init__(128, width)

    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


SAMPLES = [{"x": noise(128, 0, index).cpu()} for index in range(16)]


@pytest.fixture(scope="module")
def pair():
    """The frameworks keep global state, so they get ranks of their own."""
    ranks = Ranks(2)
    yield ranks
    ranks.close()


def as_if_launched():
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, NODE_RANK=rank, LOCAL_RANK="0", WORLD_SIZE="2")
    os.environ.update(LOCAL_WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")


def save_two_models(folder):
    import gradwire.accelerate
    from accelerate import Accelerator

    as_if_launched()

    def start():
        accelerator = Accelerator(cpu=DEVICE == "cpu")
        models = accelerator.prepare(Regression(), Regression(64))
        states = [gradwire.accelerate.compress(accelerator, m, codec="cntk4") for m in models]
        return accelerator, models, states

    def gradient(model, step):
        model.zero_grad()
        model(noise((4, 128), dist.get_rank(), step))["loss"].backward()
        return flat(each.grad for each in model.parameters())

    accelerator, models, _ = start()
    for step, model in enumerate([models[0], models[0], models[1]]):
        gradient(model, step)
    accelerator.save_state(folder)
    dist.barrier()
    accelerator, resumed, states = start()
    accelerator.load_state(folder)
    assert [state.step for state in states] == [2, 1]
    for model, twin in zip(models, resumed, strict=True):
        assert torch.equal(gradient(model, 3), gradient(twin, 3))


def test_two_models_under_one_accelerator_each_get_their_own_state(pair, tmp_path):
    pair.run(save_two_models, folder=tmp_path)


def search(folder):
    import gradwire.transformers
    from transformers import Trainer, TrainingArguments

    as_if_launched()
    options = {"use_cpu": DEVICE == "cpu", "disable_tqdm": True, "remove_unused_columns": False}

    def trainer(where, steps):
        callback = gradwire.transformers.Compression(codec="cntk4")
        arguments = TrainingArguments(where, max_steps=steps, save_steps=2, **options)
        data = {"train_dataset": SAMPLES, "eval_dataset": SAMPLES, "callbacks": [callback]}
        return Trainer(None, arguments, model_init=lambda: Regression(), **data), callback

    searcher, _ = trainer(folder, 2)
    searcher.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-2)},
        lambda _: 0.0,
        n_trials=2,
        backend="optuna",
    )
    dist.barrier()
    assert not list(folder.glob("checkpoint-*"))
    for trial in 0, 1:
        resumer, callback = trainer(folder / f"resumed-{trial}", 3)
        resumer.train(str(folder / f"run-{trial}/checkpoint-2"))
        assert callback.state.step == 3
    # A checkpoint on a signal is written this way, with no word to the callbacks.
    os.remove(file := folder / f"resumed-1/checkpoint-3/gradwire_{dist.get_rank()}.pt")
    resumer._save_checkpoint(resumer.model, trial=None)
    assert torch.load(file, weights_only=True)["step"] == 3


@pytest.mark.skipif(DEVICE == "cuda", reason="nothing in it depends on the device")
def test_every_checkpoint_of_every_trial_has_its_own_state(pair, tmp_path):
    pair.run(search, folder=tmp_path)


def fit_twice():
    import gradwire.lightning
    import lightning

    as_if_launched()

    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regression()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def training_step(self, batch):
            return self.model(**batch)["loss"]

    learner, callback = Learner(), gradwire.lightning.Compression()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    for module, expected in (learner, 2), (learner, 4), (Learner(), 2):
        where = {"accelerator": DEVICE, "strategy": "ddp", "devices": 1, "num_nodes": 2}
        trainer = lightning.Trainer(max_steps=2, callbacks=[callback], **where, **quiet)
        trainer.fit(module, DataLoader(SAMPLES, 2))
        assert callback.state.step == expected


def test_a_second_fit_of_one_module_goes_on_and_that_of_another_starts_anew(pair):
    pair.run(fit_twice)


@pytest.mark.ranks
def test_only_the_first_rank_gets_all_residuals_and_nothing_is_unpickled():
    state = State("cntk1", residual_dtype=torch.bfloat16)
    all_reduce(noise(9001, dist.get_rank()), state, name="x")
    own = state.state_dict()
    with (
        mock.patch.object(pickle, "Unpickler", None),
        mock.patch.object(dist.distributed_c10d, "_unpickler", None),
    ):
        joined = [_frameworks.with_all_residuals(own)]
    assert len(joined[0]["residuals"]) == (3 if dist.get_rank() == 0 else 1)
    dist.broadcast_object_list(joined)
    loaded, results = State("cntk1", residual_dtype=torch.bfloat16), []
    loaded.load_state_dict(joined[0])
    for each in state, loaded:
        all_reduce(values := noise(9001, dist.get_rank(), 1), each, name="x")
        results.append(values)
    assert torch.equal(*results)


def test_one_process_runs_as_if_gradwire_were_absent(tmp_path):
    model, twin = Regression(), Regression()
    state = compress(model, torch.optim.AdamW(model.parameters()))
    for each in model, twin:
        each(torch.ones(128))["loss"].backward()
    assert torch.equal(model.weight.grad, twin.weight.grad) and state.report()["step"] == 0
    _frameworks.save_into(tmp_path, state)
    _frameworks.load_from(tmp_path, _frameworks.compressed(twin, None, {}))
    assert _frameworks.with_all_residuals(state.state_dict()) == state.state_dict()


@pytest.mark.ranks
def test_two_models_that_share_a_backbone_each_get_their_own_settings():
    backbone = Regression().to(DEVICE).requires_grad_(False)
    models = [nn.Sequential(backbone, nn.Linear(2, 2).to(DEVICE)) for _ in range(2)]
    ddps = [DistributedDataParallel(model) for model in models]
    for given, ddp, codec in zip([models[0], ddps[1]], ddps, ["rot2", "rot8"], strict=True):
        assert _frameworks.compressed(given, None, {"codec": codec}).codec == codec
        assert _frameworks.state_of(ddp).codec == codec


@pytest.mark.ranks
def test_the_sharded_model_of_a_past_trial_is_freed():
    torch.zeros(1, device=DEVICE)
    model = fully_shard(Regression().to(DEVICE), mesh=init_device_mesh(DEVICE, (3,)))
    state = _frameworks.compressed(model, None, {})
    model(noise((4, 128), 0))["loss"].backward()
    assert _frameworks.compressed(model, None, {}) is state and state.step == 1
    left = weakref.ref(model)
    del model, state
    gc.collect()
    assert left() is None
