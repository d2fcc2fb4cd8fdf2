"""A test marked `ranks` runs on real ranks at once: on gloo, or on NCCL with
GRADWIRE_TEST_DEVICE=cuda. There are three, unless the mark gives another number."""

import functools
import inspect

import pytest
from ranks import Ranks

pools = []


@functools.cache
def pool_of(size):
    pools.append(Ranks(size))
    return pools[-1]


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(size=3): runs on several ranks at once")
    config.add_cleanup(lambda: [pool.close() for pool in pools])


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("ranks")
    if not mark:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    pool_of(mark.kwargs.get("size", 3)).run(
        pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in names}
    )
    return True
