"""A test marked `ranks` runs on three real ranks at once: on gloo, or on NCCL with
GRADWIRE_TEST_DEVICE=cuda."""

import inspect

import pytest
from ranks import Ranks

THREE = Ranks(3)


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks: runs on three ranks at once")
    config.add_cleanup(THREE.close)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    THREE.run(pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in names})
    return True
