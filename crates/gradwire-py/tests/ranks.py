"""Real processes that run a test together, and stay up for the next one."""

import multiprocessing
import os
import tempfile
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

DEVICE = os.environ.get("GRADWIRE_TEST_DEVICE", "cpu")
BACKEND = os.environ.get("GRADWIRE_TEST_BACKEND", "nccl" if DEVICE == "cuda" else "gloo")
PATIENCE = timedelta(seconds=int(os.environ.get("GRADWIRE_TEST_SECONDS", "180")))

store = None

# Importing torch takes seconds, so it is done once, in the process that ranks are forked from.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


def serve(rank, size, folder, pipe):
    global store
    # NCCL lets ranks share a GPU if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(BACKEND, store=store, rank=rank, world_size=size, timeout=PATIENCE)
    while True:
        function, arguments = pipe.recv()
        os.environ.pop("GRADWIRE_HOST", None)
        try:
            # An unexpected warning fails a test, be it ours or PyTorch's about our calls.
            with warnings.catch_warnings():
                warnings.filterwarnings("error", category=FutureWarning, module="gradwire")
                warnings.filterwarnings("error", message=".*(residual|the rule|all_gather)")
                pipe.send((None, function(**arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


class Ranks:
    def __init__(self, size):
        self.size, self.processes = size, []

    def start(self):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes = []
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, self.folder.name, theirs)
            self.processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)

    def run(self, function, **arguments):
        """Each rank's result. A failure leaves the ranks out of step, so they are replaced."""
        if not self.processes:
            self.start()
        for pipe in self.pipes:
            pipe.send((function, arguments))
        results = {}
        try:
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = wait(waiting, PATIENCE.total_seconds())
                assert ready, f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang"
                for pipe in ready:
                    failure, results[pipe] = pipe.recv()
                    assert not failure, f"on rank {self.pipes.index(pipe)}: {failure}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes = []
