"""Each framework's job as a site: it joins another, follows its step, and keeps its state."""

import os
import traceback

import pytest
import torch
import torch.distributed as dist
from gradwire import _frameworks
from ranks import DEVICE, PATIENCE
from rendezvous import SECRET, Job
from sites import weights
from test_adapters import SAMPLES, Regression
from test_diloco_sites import site_job
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

STEPS = 12


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def with_transformers(folder, steps, resumes, settings):
    import gradwire.transformers
    from transformers import Trainer, TrainingArguments

    options = {"use_cpu": DEVICE == "cpu", "disable_tqdm": True, "remove_unused_columns": False}
    arguments = TrainingArguments(folder, max_steps=steps, learning_rate=0.01, **options)
    callback = gradwire.transformers.DiLoCo(**settings)
    trainer = Trainer(Regression(), arguments, train_dataset=SAMPLES, callbacks=[callback])
    trainer.train(resumes)
    return trainer.model, callback.sites, trainer.lr_scheduler


def with_accelerate(folder, steps, resumes, settings):
    import gradwire.accelerate
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=DEVICE == "cpu"), Regression()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, schedule(optimizer))
    sites = gradwire.accelerate.DiLoCo(accelerator, model, optimizer, **settings)
    if resumes:
        accelerator.load_state(folder)
    while sites.step < steps:
        accelerator.backward(model(torch.randn(128, device=accelerator.device))["loss"])
        optimizer.step()
        scheduler.step()
    sites.synchronize()
    accelerator.save_state(folder)
    return model, sites, scheduler.scheduler


def with_lightning(folder, steps, resumes, settings):
    import gradwire.lightning
    import lightning

    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regression()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]

        def training_step(self, batch):
            return self.model(**batch)["loss"]

    learner, callback = Learner(), gradwire.lightning.DiLoCo(**settings)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator=DEVICE, max_steps=steps, callbacks=[callback], **quiet)
    trainer.fit(learner, DataLoader(SAMPLES, 2), ckpt_path=folder / "last" if resumes else None)
    trainer.save_checkpoint(folder / "last")
    return learner, callback.sites, trainer.lr_scheduler_configs[0].scheduler


def run(framework, folders, address, pipe):
    """The first run of each site has its own folder, and only the first site resumes."""
    os.environ["GRADWIRE_SECRET"] = SECRET
    torch.set_num_threads(1)
    try:
        for (folder, resumes), steps in zip(folders, [STEPS, 2 * STEPS], strict=True):
            settings = {"rendezvous": address, "every": 4, "min_sites": 2}
            model, sites, scheduler = framework(folder, steps, resumes, settings)
            outer_steps, missed = sites._timetable.outer_steps, sites._timetable.rates.missed
            counts = sites.step, scheduler.last_epoch + missed, outer_steps
            pipe.send([*counts, weights(model).cpu().numpy().tobytes()])
            sites._membership.close()
    except Exception:
        pipe.send([traceback.format_exc()])


@pytest.mark.parametrize("framework", [with_transformers, with_accelerate, with_lightning])
def test_a_new_site_joins_one_that_resumes_from_the_frameworks_checkpoint(framework, tmp_path):
    runs = [[("a", False), ("a", True)], [("b", False), ("c", False)]]
    with Job(tmp_path) as job:
        folders = [[(tmp_path / name, resumes) for name, resumes in own] for own in runs]
        pipes = [job.start(run, framework, own, job.address)[1] for own in folders]
        for least in STEPS, 2 * STEPS:
            assert all(pipe.poll(PATIENCE.total_seconds()) for pipe in pipes)
            ends = [pipe.recv() for pipe in pipes]
            assert [len(each) for each in ends] == [4, 4], ends
            assert ends[0] == ends[1]
            step, scheduled, outer_steps, _ = ends[0]
            # Each run ends with four outer steps of `synchronize`, which only a state remembers.
            assert step == scheduled >= least and outer_steps >= least + 4 * least // STEPS


@pytest.mark.ranks
def test_a_model_that_the_framework_wraps_across_the_sites_is_refused():
    ddp = DistributedDataParallel(model := Regression().to(DEVICE))
    with pytest.raises(ValueError, match="they are one site"):
        _frameworks.between_sites(model, torch.optim.SGD(ddp.parameters()), [], {})


@pytest.mark.ranks(size=4)
def test_one_checkpoint_holds_the_state_of_every_shard():
    model, optimizer, sites = site_job("fsdp")
    model(torch.ones(8, 128, device=DEVICE)).backward()
    optimizer.step()
    files = [_frameworks.with_all_shards(sites.state_dict())]
    dist.broadcast_object_list(files)
    again, _, sites = site_job("fsdp")
    _frameworks.load_own_shard(files[0], sites)
    assert len(files[0]) == 2 and sites.step == 1
    assert torch.equal(weights(again), weights(model))
