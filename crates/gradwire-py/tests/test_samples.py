"""The Python samples of the manual, run as they are written."""

import copy
import re
from pathlib import Path

import gradwire.torch
import pytest
import torch
import torch.distributed as dist
from ranks import DEVICE
from support import assert_error, assert_same_on_all_ranks, noise
from torch.nn.parallel import DistributedDataParallel

ROOT = Path(__file__).parents[3]
PAGES = [*ROOT.glob("README.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("crates/*/README.md")]
SAMPLES = [
    pytest.param(code, id=f"{page.relative_to(ROOT)}-{index}")
    for page in sorted(PAGES)
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    # test_diloco_rendezvous.py runs the one, and the other needs a whole engine of vLLM.
    if "rendezvous=" not in code and "vllm" not in code
]


@pytest.mark.ranks
@pytest.mark.parametrize("code", SAMPLES)
def test_a_sample_does_what_it_says(code):
    model = torch.nn.Sequential().to(DEVICE)
    model.embedding, model.head = torch.nn.Embedding(100, 64), torch.nn.Linear(64, 100)
    names = {
        "gradwire": gradwire,
        "torch": torch,
        "model": model,
        "ddp_model": DistributedDataParallel(model.to(DEVICE)),
        "optimizer": torch.optim.AdamW(model.parameters()),
        "state": gradwire.torch.State(),
        "anchor": {name: noise(p.shape, dist.get_rank()) for name, p in model.named_parameters()},
        "whole": torch.ones(3 * 8192, device=DEVICE),
        "shard": torch.zeros(8192, device=DEVICE),
        "values": noise(8192, 0),
        "step": 3,
        "other_model": copy.deepcopy(model).requires_grad_(False).bfloat16(),
        "batches": [torch.tensor([dist.get_rank(), step], device=DEVICE) for step in range(40)],
        "loss_of": lambda batch: model(batch).square().mean(),
    }
    names["other_model"].head.weight.zero_()
    exec(code, names)
    if "register_comm_hook" in code or "compress(" in code:
        names["ddp_model"](torch.tensor([dist.get_rank()], device=DEVICE)).sum().backward()
        assert names["state"].bytes_sent > 0
        assert_same_on_all_ranks(model.head.weight.grad)
    elif "DiLoCo(" in code:
        assert names["sites"].step == 40 and names["sites"].bytes_sent > 0
        assert_same_on_all_ranks(model.head.weight.detach())
    elif "WeightSender(" in code:
        assert torch.equal(names["other_model"].head.weight, model.head.weight.bfloat16())
    elif "reduce_scatter" in code:
        assert_same_on_all_ranks(names["change"])
        assert_error(names["shard"], torch.ones_like(names["shard"]), below=0.013)
        assert_same_on_all_ranks(names["whole"])
    else:
        assert_error(names["values"], noise(8192, 0), above=0.01, below=0.013)
