"""The jobs whose states are in `data/states-*.pt`. Releases made those files; keep them."""

import torch
import torch.distributed as dist
from gradwire.torch import State, all_reduce
from ranks import DEVICE
from support import Probe, backward, flat, wrap

SHAPES = [(32, 130), (64,), (4200,)]
SETTINGS = [{}, {"codec": "rot2", "error_feedback": True}]
SECOND_SHAPES = [(32, 130), (64,), (33, 128), *[(4, 150)] * 8]


def second_job():
    """For format 2: Muon's residuals, also of small matrices that share blocks, and a rule."""
    probe = Probe(SECOND_SHAPES).to(DEVICE)
    first, vector, ruled, *small = probe.parameters()
    optimizers = [torch.optim.Muon([first, *small]), torch.optim.AdamW([vector, ruled])]
    state = State(optimizer=optimizers, rule={ruled: "rot8"}, warmup_steps=1, seed=5)
    return wrap(probe, state), state


def pattern(shape, step, index, rank=None):
    """Whole numbers, which are the same under every version of PyTorch."""
    rank = dist.get_rank() if rank is None else rank
    places = torch.arange(torch.Size(shape).numel()) + 7 * rank + 31 * step + 101 * index
    return (places**2 % 97 - 48).float().reshape(shape).to(DEVICE)


def take_step(model, state, step, shapes=SHAPES):
    gradients = backward(model, [pattern(shape, step, i) for i, shape in enumerate(shapes)])
    loose = pattern((4100,), step, 9)
    all_reduce(loose, state, name="outer")
    return flat([*gradients, loose]).cpu()
