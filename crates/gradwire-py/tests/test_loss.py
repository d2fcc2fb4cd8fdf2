"""Short training runs under FSDP2, with and without `compress`, on two hosts of two ranks."""

import pytest
import torch
import torch.distributed as dist
from gradwire.torch import compress
from ranks import DEVICE
from support import noise, place_on
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

WORDS, WIDTH, STEPS, ROWS = 64, 256, 40, 256


class Language:
    """Each word's chances follow from the word before it. `drift` moves them in four directions."""

    def __init__(self, drift):
        directions = noise((WORDS, 4), 0, index=2) @ noise((4, WORDS), 0, index=3)
        self.chances = (2 * noise((WORDS, WORDS), 0, index=1) + drift * directions).softmax(1).cpu()

    def sample(self, seed):
        generator = torch.Generator().manual_seed(seed)
        words = torch.randint(WORDS, (ROWS,), generator=generator)
        following = self.chances[words].multinomial(1, generator=generator).flatten()
        return words.to(DEVICE), following.to(DEVICE)

    def expected_loss(self, model):
        with torch.no_grad():
            return float(model(torch.arange(WORDS, device=DEVICE), self.chances.to(DEVICE)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WORDS)
        )

    def forward(self, words, following):
        return nn.functional.cross_entropy(self.layers(words), following)


class Lora(nn.Module):
    def __init__(self, base, rank=16):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def train(model, language, seeds):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    for step, seed in enumerate(seeds):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / STEPS)
        optimizer.zero_grad()
        model(*language.sample(seed)).backward()
        optimizer.step()
    return model


def pretrained_with_lora():
    model = train(Model().to(DEVICE), Language(0), range(STEPS)).requires_grad_(False)
    for index in 1, 3:
        model.layers[index] = Lora(model.layers[index])
    return model


@pytest.mark.ranks(size=4)
@pytest.mark.parametrize("new_model", [Model, pretrained_with_lora])
def test_the_loss_ends_within_half_a_percent_of_exact_and_coarse_codecs_do_not(new_model):
    place_on("aabb")
    # This starts the first GPU before the mesh can give each rank one of its own.
    language = Language(1)
    mesh = init_device_mesh(DEVICE, (4,))

    def final_loss(settings):
        model = fully_shard(new_model().to(DEVICE), mesh=mesh)
        if settings is not None:
            compress(model, **settings)
        seeds = range(100 + dist.get_rank(), 100 + 4 * STEPS, 4)
        return language.expected_loss(train(model, language, seeds))

    exact, ours, coarse = map(final_loss, [None, {}, {"codec": "rot1", "weight_codec": "rot2"}])
    assert exact < 0.8 * language.expected_loss(new_model().to(DEVICE))
    assert ours != exact and ours < 1.005 * exact < coarse
