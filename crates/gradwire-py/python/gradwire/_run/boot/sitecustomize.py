"""Every Python under `gradwire run` imports this as it starts, whatever its version and purpose.

So this imports nothing, and only waits for the process to make a process group of PyTorch's.
"""

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))


class Finder:
    """Has the other finders find the module that defines `init_process_group`, and wraps that
    function before any other module can import it."""

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "Any":
        if name != "torch.distributed.distributed_c10d" or self not in sys.meta_path:
            return None
        from importlib.util import find_spec

        sys.meta_path.remove(self)
        spec: Any = find_spec(name)
        load = spec.loader.exec_module

        def load_and_wrap(module: "Any") -> None:
            load(module)
            if module.__name__ == name:
                wrap(module)

        spec.loader.exec_module = load_and_wrap
        return spec


def wrap(module: "Any") -> None:
    import functools

    begin, end = module.init_process_group, module.destroy_process_group

    @functools.wraps(begin)
    def init_process_group(*args: "Any", **kwargs: "Any") -> None:
        begin(*args, **kwargs)
        take_notice()
        import_job().begin(os.environ.get("GRADWIRE_RUN_CODEC") or None)

    @functools.wraps(end)
    def destroy_process_group(group: "Any" = None, *args: "Any", **kwargs: "Any") -> None:
        if module.is_initialized():
            import_job().before_destroying(group)
        end(group, *args, **kwargs)

    module.init_process_group = init_process_group
    module.destroy_process_group = destroy_process_group


def import_job() -> "Any":
    """A Python that lacks the package gets the command's own, as when pipx has installed that."""
    from importlib import import_module, machinery, util

    if util.find_spec("gradwire") is None:
        folder = os.path.normpath(os.path.join(HERE, "..", "..", ".."))
        spec: Any = machinery.PathFinder.find_spec("gradwire", [folder])
        sys.modules["gradwire"] = package = util.module_from_spec(spec)
        spec.loader.exec_module(package)
    return import_module("gradwire._run.job")


def take_notice() -> bytes:
    """Removes the notice that no job began, and returns it if it was still there."""
    try:
        with open(os.environ.get("GRADWIRE_RUN_NOTICE", ""), "rb") as notice:
            os.remove(notice.name)
            return notice.read()
    except OSError:
        return b""


@atexit.register
def give_notice() -> None:
    """The watcher would print it too, but only after the shell's next prompt."""
    if os.environ.get("GRADWIRE_RUN_PID") == str(os.getpid()) and sys.stderr:
        sys.stderr.write(take_notice().decode())


def import_the_users_own() -> None:
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != HERE]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


sys.meta_path.insert(0, Finder())
import_the_users_own()
