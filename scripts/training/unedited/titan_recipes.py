"""Recipes for torchtitan's trainer: its debug Llama on local text, in two layouts.

torchtitan wants a GPU for its memory statistics, its attention, its products of mixed types and
its reductions. Without one, these recipes give it stand-ins for those.
"""

import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.attention import InnerAttention
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

CONTEXT = 64


class PlainAttention(InnerAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__()

    def forward(self, q_THK: Tensor, k_THK: Tensor, v_THV: Tensor, **_: Any) -> Tensor:
        rows = (each.unflatten(0, (-1, CONTEXT)).transpose(1, 2) for each in (q_THK, k_THK, v_THV))
        query, key, value = rows
        mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return mixed.transpose(1, 2).flatten(0, 1)


def add_product(start: Tensor, a: Tensor, b: Tensor, to: torch.dtype, **options: Any) -> Tensor:
    return torch.addmm(start, a.to(to), b.to(to), **options)


def use_the_cpu(config: Any) -> None:
    device = Mock(
        device_count=lambda: 1, current_device=int, get_device_name=str, memory_stats=lambda _: {}
    )
    device.get_device_properties = lambda _: SimpleNamespace(total_memory=2**30)
    stand_ins = {"device_type": "cpu", "device_module": device}
    for name, module in [*sys.modules.items()]:
        if name.startswith("torchtitan.") and vars(module).keys() & stand_ins:
            vars(module).update(stand_ins)
    torch.library.register_kernel("aten::mm.dtype", "cpu", lambda a, b, to: a.to(to) @ b.to(to))
    torch.library.register_kernel("aten::addmm.dtype_out", "cpu", add_product)
    divide = FSDPModule.set_gradient_divide_factor

    def divide_after_summing(module: FSDPModule, factor: float) -> None:
        divide(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    # Gloo cannot multiply as it sums.
    FSDPModule.set_gradient_divide_factor = divide_after_summing  # type: ignore
    config.model.local_compile_regions = []
    for layer in config.model.layers:
        layer.attention.inner_attention = PlainAttention.Config()


def recipe(steps: int = 40, **degrees: int) -> Any:
    config = llama3_debugmodel(
        CONTEXT, parallelism=ParallelismConfig(**degrees), attn_backend="flex"
    )
    config.hf_assets_path, config.debug.seed = "../tokenizer", 0
    config.dataloader.dataset.dataset.source.load_dataset_kwargs["data_files"] = (
        "../data/train.jsonl"
    )
    config.training.steps, config.activation_remat = steps, None
    config.training.num_tokens_per_microbatch_per_dp_rank = 4 * CONTEXT
    config.checkpointer = CheckpointManager.Config(interval=20)
    if not torch.cuda.is_available():
        use_the_cpu(config)
    return config


def fsdp2() -> Any:
    return recipe()


def tensor_parallel() -> Any:
    return recipe(10, tensor_parallel_degree=2)
