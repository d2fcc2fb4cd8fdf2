"""The adapter for vLLM. The last test needs vLLM itself, whose loader also runs without a GPU."""

from importlib.util import find_spec
from unittest import mock

import gradwire.vllm
import pytest
import torch
from gradwire.torch import WeightSender


class Llm:
    """Stands for `vllm.LLM`, with a worker for each function that loads weights."""

    def __init__(self, *loaders):
        self.workers, self.reset_prefix_cache = [], mock.Mock()
        for loader in loaders:
            self.workers.append(gradwire.vllm.Worker())
            self.workers[-1].reload_weights = loader

    def collective_rpc(self, method, args):
        return [getattr(worker, method)(*args) for worker in self.workers]


def test_workers_that_read_while_the_trainer_publishes_end_with_the_same_weights(tmp_path):
    model, loaded = torch.nn.Linear(8, 8), [{}, {}]
    sender = WeightSender(model)

    def step():
        model.bias.data += 1
        sender.publish(tmp_path)

    def first(weights_iterator):
        if not loaded[0]:
            step()
        loaded[0] = dict(weights_iterator)

    llm = Llm(first, lambda weights_iterator: loaded[1].update(weights_iterator))
    assert gradwire.vllm.catch_up(llm, tmp_path) == 0 and not llm.reset_prefix_cache.called
    step()
    assert gradwire.vllm.catch_up(llm, tmp_path) == 2 and llm.reset_prefix_cache.called
    for each in loaded:
        torch.testing.assert_close(each, dict(model.state_dict()), rtol=0, atol=0)


def test_a_load_that_failed_is_made_again(tmp_path):
    WeightSender(torch.nn.Linear(8, 8)).publish(tmp_path)
    llm = Llm(loader := mock.Mock(side_effect=[MemoryError, None]))
    with pytest.raises(MemoryError):
        gradwire.vllm.catch_up(llm, tmp_path)
    assert [gradwire.vllm.catch_up(llm, tmp_path) for _ in range(2)] == [1, 1]
    assert loader.call_count == 2


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_a_fused_layer_of_vllm_gets_the_one_part_that_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    from transformers import LlamaConfig, LlamaForCausalLM
    from vllm import distributed
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    # Only the kernels need Triton, and none runs here.
    monkeypatch.setattr("vllm.platforms.cpu.CpuPlatform.check_and_update_config", lambda *_: None)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    trained = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes))
    trained.save_pretrained(tmp_path / "model")
    described = ModelConfig(str(tmp_path / "model"), dtype="bfloat16", skip_tokenizer_init=True)
    config, sender = VllmConfig(described), WeightSender(trained, torch.bfloat16)
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        served = get_model(vllm_config=config)
        llm = Llm(
            lambda weights_iterator: reload_weights(config, served, weights_iterator, None, True)
        )
        attention = trained.model.layers[0].self_attn
        for _ in range(3):
            attention.k_proj.weight.data *= 1.01
            sender.publish(tmp_path / "updates")
            gradwire.vllm.catch_up(llm, tmp_path / "updates")
            parts = [each.weight for each in (attention.q_proj, attention.k_proj, attention.v_proj)]
            fused = served.model.layers[0].self_attn.qkv_proj.weight
            assert torch.equal(fused, torch.cat(parts).bfloat16())
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()
