"""Runs other people's trainers on two hosts: plain, under `gradwire run`, and resumed under it.

    pip install ./crates/gradwire-py trl peft lightning torchtitan
    cargo xtask shaped --rate 10gbit python scripts/training/unedited/compare.py trl target/unedited

The bytes are read from the interface, from the launcher's start to its end. The script fails
unless they are 6 times fewer, the losses are within 0.5% of the plain one, and the report's ratio
is within 10% of the interface's. In `tensor-parallel` there is nothing to gain.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
HOST, ADDRESS = os.environ.get("GROUP_RANK", "0"), os.environ.get("MASTER_ADDR", "")
OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")
TORCHRUN = f"--nnodes 2 --nproc_per_node 1 --node_rank {HOST} --master_addr {ADDRESS}"
NO_GAIN = "tensor-parallel"
TITANS_LOSS = r"loss: \D*?(\d+\.\d+)"


class Job(NamedTuple):
    command: str
    """It runs in a folder of its own, beside `data`."""
    resume: str
    loss: str
    """A pattern whose last match is the loss at the end."""


def titan(recipe: str) -> Job:
    command = f"torchrun {TORCHRUN} -m torchtitan.train --module titan_recipes --config {recipe}"
    return Job(command, "--resume-step 20", TITANS_LOSS)


JOBS = {
    "trl": Job(
        f"trl sft {TORCHRUN} --model_name_or_path HuggingFaceTB/SmolLM2-135M --dtype float32 "
        "--dataset_name ../data --use_peft --lora_target_modules all-linear --lora_r 8 "
        "--use_cpu --bf16 false --gradient_checkpointing false --learning_rate 1e-3 "
        "--max_length 64 "
        "--per_device_train_batch_size 1 --max_steps 20 --save_steps 10 --eval_strategy steps "
        "--eval_steps 20 --report_to none --disable_tqdm true --output_dir out",
        "--resume_from_checkpoint out/checkpoint-10",
        r"'eval_loss': '?([\d.]+)",
    ),
    "lightning": Job(f"python {HERE}/lightning_job.py", "--resume", r"loss ([\d.]+)"),
    "accelerate": Job(
        f"accelerate launch --num_machines 2 --num_processes 2 --machine_rank {HOST} "
        f"--main_process_ip {ADDRESS} --main_process_port 29500 --mixed_precision bf16 --use_fsdp "
        "--fsdp_version 2 --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP "
        "--fsdp_transformer_layer_cls_to_wrap Block --fsdp_cpu_ram_efficient_loading false "
        "--fsdp_sync_module_states false "
        f"--fsdp_state_dict_type SHARDED_STATE_DICT {HERE}/accelerate_job.py",
        "--resume",
        r"loss ([\d.]+)",
    ),
    "torchtitan": titan("fsdp2"),
    # The last release that PyTorch 2.11 can import. It needs a GPU, and no recipe.
    "torchtitan-0.2": Job(
        f"torchrun {TORCHRUN} -m torchtitan.train --model.name llama3 --model.flavor debugmodel "
        "--model.hf_assets_path ../tokenizer --training.dataset_path ../data --training.steps 40 "
        "--training.seq_len 128 --training.local_batch_size 4 --lr_scheduler.warmup_steps 2 "
        "--debug.seed 0 --checkpoint.enable --checkpoint.interval 20",
        "--checkpoint.load_step 20",
        TITANS_LOSS,
    ),
    NO_GAIN: titan("tensor_parallel"),
}


def make_data(folder: Path) -> None:
    """Pieces of Python's standard library, and a tokenizer for torchtitan's debug model."""
    from tokenizers import ByteLevelBPETokenizer

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(each.read_text("utf-8", "replace") for each in files)[:1_000_000]
    pieces = [text[at : at + 2000] for at in range(0, len(text), 2000)]
    (folder / "tokenizer").mkdir(parents=True)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(pieces, 2048, show_progress=False, special_tokens=["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(ends))
    (folder / "data").mkdir()
    for name, part in (
        ("train", [p for i, p in enumerate(pieces) if i % 32]),
        ("test", pieces[::32]),
    ):
        lines = (json.dumps({"text": each}) + "\n" for each in part)
        (folder / f"data/{name}.jsonl").write_text("".join(lines))


def carried() -> int:
    counts = Path("/proc/self/net/dev").read_text().partition("wire:")[2].split()
    return int(counts[0]) + int(counts[8])


def wait_until(is_done: Callable[[], bool]) -> None:
    while not is_done():
        time.sleep(0.1)


def run(command: str, folder: Path, name: str) -> tuple[int, str]:
    """The bytes that crossed the link, and this host's output."""
    variables = {key: value for key, value in os.environ.items() if key not in OF_A_RANK}
    paths = [str(HERE), str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables |= {"NODE_RANK": HOST, "PYTHONPATH": os.pathsep.join(paths), "NO_COLOR": "1"}
    folder.mkdir(exist_ok=True)
    before, log = carried(), folder / f"{name}-{HOST}.log"
    with log.open("w") as output:
        subprocess.run(
            command.split(), cwd=folder, env=variables, stdout=output, stderr=output, check=True
        )
    crossed = carried() - before
    (folder / f"{name}-{HOST}.ended").touch()
    wait_until(lambda: len([*folder.glob(f"{name}-*.ended")]) == 2)
    return crossed, log.read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("folder", type=Path, help="a new one, for data, checkpoints and logs")
    options = parser.parse_args()
    job, folder, ready = JOBS[options.job], options.folder, options.folder / "ready"
    if HOST == "0":
        make_data(folder)
        ready.touch()
    wait_until(ready.exists)

    compressed = f"{shutil.which('gradwire')} run -- {job.command}"
    runs = [run(job.command, folder / "plain", "plain"), run(compressed, folder / "run", "run")]
    if options.job != NO_GAIN:
        runs.append(run(f"{compressed} {job.resume}", folder / "run", "resumed"))
    if HOST != "0":
        return
    (plain, _), (sent, log), *_ = runs
    exact, *losses = (float(re.findall(job.loss, text)[-1]) for _, text in runs)
    ratio, reported = plain / sent, float(re.findall(r"([\d.]+) times fewer bytes", log)[-1])
    print(log[log.rindex("gradwire: the bytes") :])
    print("| job | plain MB | MB | times fewer | reported | plain loss | loss | resumed |")
    figures = f"{plain / 1e6:.1f} | {sent / 1e6:.1f} | {ratio:.1f} | {reported} | {exact}"
    print(f"| {options.job} | {figures} |", *(f"{each / exact - 1:+.2%} |" for each in losses))
    gains = ratio >= 6 or options.job == NO_GAIN
    learns = all(abs(each / exact - 1) <= 0.005 for each in losses)
    if not (gains and learns and abs(reported / ratio - 1) <= 0.1):
        sys.exit("a figure misses its target")


if __name__ == "__main__":
    main()
