"""Real processes for the tests of sites that come and go: a rendezvous, and sites that keep on
stepping while they answer questions."""

import contextlib
import os
import signal
import sys
import time
import traceback
import types

import torch
import torch.distributed as dist
from gradwire._rendezvous.__main__ import serve
from ranks import BACKEND, PATIENCE, context
from sites import batch

SECRET = "the tests' own secret"


def until(is_met):
    deadline = time.monotonic() + PATIENCE.total_seconds()
    while not (result := is_met()):
        assert time.monotonic() < deadline, "the sites hang"
        time.sleep(0.05)
    return result


def _serve(address, pipe):
    os.environ.update(GRADWIRE_SECRET=SECRET)
    sys.stdout = types.SimpleNamespace(write=pipe.send, flush=lambda: None)
    serve(address)


def _train(make, settings, place, pipe):
    os.environ.update(GRADWIRE_SECRET=SECRET, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        store, rank, size = place
        if size > 1:
            os.environ["NCCL_HOSTID"] = f"{store} {rank}"
            dist.init_process_group(BACKEND, f"file://{store}", PATIENCE, size, rank)
        own = types.SimpleNamespace(taken=0, pause=0.01, after_step=lambda: None)
        own.model, own.optimizer, own.sites = make(own, **settings)
        while True:
            while _has_a_question(pipe, rank, size):
                question, names = pipe.recv()
                pipe.send(
                    (
                        None,
                        eval(
                            question,
                            {
                                **vars(sys.modules[make.__module__]),
                                **vars(own),
                                "own": own,
                                **names,
                            },
                        ),
                    )
                )
            time.sleep(own.pause)
            own.model.zero_grad()
            own.model(getattr(own, "batch", batch)(own.taken, os.getpid())).backward()
            own.optimizer.step()
            own.taken += 1
            own.after_step()
    except Exception:
        pipe.send((traceback.format_exc(), None))


def _has_a_question(pipe, rank, size):
    """The ranks of a site answer after the same step."""
    answers = [pipe.poll()]
    if size > 1:
        dist.broadcast_object_list(answers, 0)
    return answers[0]


class Site:
    def __init__(self, processes, pipes):
        self.processes, self.pipes = processes, pipes

    def tell(self, expression, **names):
        for pipe in self.pipes:
            pipe.send((expression, names))

    def answer(self):
        """That of all its ranks."""
        answers = []
        for pipe in self.pipes:
            assert pipe.poll(PATIENCE.total_seconds()), "the site hangs"
            failure, answer = pipe.recv()
            assert not failure, failure
            answers.append(answer)
        assert all(each == answers[0] for each in answers)
        return answers[0]

    def __call__(self, expression, **names):
        """Evaluates an expression between two steps."""
        self.tell(expression, **names)
        return self.answer()

    def signal(self, number):
        for each in self.processes:
            os.kill(each.pid, number)


class Job(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.address, self.count = folder, "127.0.0.1:0", 0
        self.start_rendezvous()

    def start(self, function, *arguments):
        ours, theirs = context.Pipe()
        (process := context.Process(target=function, args=(*arguments, theirs))).start()
        theirs.close()
        self.callback(process.join)
        self.callback(process.kill)
        return process, ours

    def start_rendezvous(self):
        self.rendezvous, pipe = self.start(_serve, self.address)
        self.address = pipe.recv().split()[-1]
        self.callback(pipe.close)

    def site(self, make, ranks=1, **settings):
        self.count += 1
        settings, store = {"rendezvous": self.address, **settings}, self.folder / str(self.count)
        started = [self.start(_train, make, settings, (store, r, ranks)) for r in range(ranks)]
        return Site(*zip(*started, strict=True))

    def sites(self, make, count, **settings):
        sites = [self.site(make, min_sites=count, **settings) for _ in range(count)]
        together(sites)
        return sites


def together(sites):
    """Waits until these sites are the job, and it has taken outer steps."""
    until(lambda: all(site("sites.members") == len(sites) for site in sites))
    outer_steps = "sites._timetable.outer_steps"
    before = max(site(outer_steps) for site in sites)
    until(lambda: all(site(outer_steps) > before + 2 for site in sites))


def end_alike(sites):
    for site in sites:
        site.tell("sites.synchronize() or (sites.step, everything(model).cpu().numpy().tobytes())")
    assert len({site.answer() for site in sites}) == 1


def kill(site):
    site.signal(signal.SIGKILL)
