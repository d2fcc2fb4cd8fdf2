"""TRL's GRPO trains a small model on one host, and a worker generates for it on another.

    python with_trl.py worker 10.0.0.2    # first, on the host with that address
    python with_trl.py trainer 10.0.0.2

The worker gets the trainer's weights before each batch, and both sides compare their hashes. The
last update is sent once more as a plain copy, to time that too. Anyone who can reach the worker's
address can use it, so choose one on a network that you trust.
"""

import argparse
import hashlib
import json
import tempfile
import time
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import gradwire.torch
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, PORT, STEPS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 29600, 5, 12
PROMPTS = ["The best thing about winter is", "A good breakfast has", "Rivers flow because"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def in_bf16(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: each.detach().bfloat16().cpu() for name, each in model.named_parameters()}


def digest(model: torch.nn.Module) -> str:
    return hashlib.sha256(safetensors.torch.save(in_bf16(model))).hexdigest()


def serve(connection: Connection) -> None:
    """Each request is a line of JSON and then some weights, which are answered first."""
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    receiver = gradwire.torch.WeightReceiver(model.to(DEVICE))
    connection.send_bytes(b"ready")
    while prompts := json.loads(connection.recv_bytes()):
        receiver.apply(connection.recv_bytes())
        connection.send_bytes(b"applied")
        # GRPO repeats one prompt for each of its completions, so none needs padding.
        asked = tokenizer(prompts, return_tensors="pt").to(DEVICE)
        tokens = model.generate(**asked, do_sample=True, max_new_tokens=NEW_TOKENS)
        answer = asked.input_ids.tolist(), tokens[:, asked.input_ids.size(1) :].tolist()
        connection.send_bytes(json.dumps([digest(model), *answer]).encode())
    model.load_state_dict(safetensors.torch.load(connection.recv_bytes()), strict=False)
    connection.send_bytes(b"applied")


def train(connection: Connection) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    sender = gradwire.torch.WeightSender(model, dtype=torch.bfloat16)
    connection.recv_bytes()

    def send(label: str, prompts: list[str], weights: Any) -> None:
        began = time.perf_counter()
        connection.send_bytes(json.dumps(prompts).encode())
        connection.send_bytes(data := weights())
        connection.recv_bytes()
        print(f"{label}: {len(data) / 1e6:.2f} MB, a pause of {time.perf_counter() - began:.2f} s")

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        send(f"after step {trainer.state.global_step}", prompts, sender.update)
        theirs, prompt_ids, completion_ids = json.loads(connection.recv_bytes())
        assert theirs == digest(model), "the worker's weights are not the trainer's"
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    def brevity(completions: list[str], **_: object) -> list[float]:
        return [-float(len(each)) for each in completions]

    with tempfile.TemporaryDirectory() as folder:
        sizes: dict[str, Any] = {"per_device_train_batch_size": 4, "num_generations": 4}
        quiet: dict[str, Any] = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        rate: dict[str, Any] = {"learning_rate": 1e-6, "lr_scheduler_type": "constant"}
        device: dict[str, Any] = {"use_cpu": DEVICE == "cpu", "bf16": DEVICE == "cuda"}
        trainer = GRPOTrainer(
            model,
            brevity,
            GRPOConfig(folder, max_steps=STEPS, **sizes, **quiet, **rate, **device),
            Dataset.from_dict({"prompt": PROMPTS}),
            rollout_func=rollout,
        )
        trainer.train()
        rollout(PROMPTS[:1], trainer)
    send("a plain copy", [], lambda: safetensors.torch.save(in_bf16(model)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("role", choices=["trainer", "worker"])
    parser.add_argument("address", help="the worker's")
    options = parser.parse_args()
    if options.role == "worker":
        with Listener((options.address, PORT)) as listener, listener.accept() as connection:
            serve(connection)
    else:
        with Client((options.address, PORT)) as connection:
            train(connection)


if __name__ == "__main__":
    main()
