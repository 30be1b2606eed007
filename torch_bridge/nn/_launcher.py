"""Runs a script with our wrappers in the place of torch's, and says at the end what ran where.

The script's child processes get the same wrappers: those that `multiprocessing` starts, and those
in which the script runs itself again, as Lightning does for its ranks.
"""

import argparse
import atexit
import builtins
import contextlib
import dataclasses
import functools
import multiprocessing.spawn
import multiprocessing.util
import os
import subprocess
import sys
import tempfile
import types
from importlib.machinery import SourceFileLoader
from typing import Any

from torch import nn

import jaxsync
from torch_bridge.nn._data_parallel import DataParallel, data_parallel
from torch_bridge.nn._distributed import DistributedDataParallel
from torch_bridge.nn._execute.devices import MAX_DEVICE_ID
from torch_bridge.nn._explain import History
from torch_bridge.nn._routing import Router

_NOTHING_RAN = (
    "torch_bridge: nothing ran in JAX, since the script never built and called a `DataParallel` or "
    "a `DistributedDataParallel`. Many scripts do so only if they see several GPUs. Wrap the model "
    "in any case, or add `torch_bridge.nn.parallelize(model)`.\n"
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m torch_bridge", description=__doc__.split("\n")[0])
    parser.add_argument("--devices", type=int, metavar="N", help="CPU devices, or the first GPUs")
    parser.add_argument("--strict", action="store_true", help="raise if weights would run in torch")
    # `torch.distributed.launch` puts this one of the script's arguments first.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    options = parser.parse_args()
    if options.devices is not None and not 0 < options.devices <= MAX_DEVICE_ID + 1:
        parser.error(f"--devices must be from 1 to {MAX_DEVICE_ID + 1}, but is {options.devices}")
    script, *arguments = options.command or [""]
    if not os.path.isfile(script):
        parser.error(f"give the path of a Python script: {script!r} is no file")

    own = sys.argv[1 : -len(options.command)]
    for_script = [word for word in own if word.startswith("--local")]
    _launch_again_with([word for word in own if word not in for_script], os.path.realpath(script))
    reports = tempfile.NamedTemporaryFile("w+", prefix="torch_bridge")  # noqa: SIM115
    _Launch(options.devices, options.strict, reports.name).install()
    atexit.register(_print_reports, reports, os.getpid())
    _run([script, *for_script, *arguments])


def _run(argv: list[str]) -> None:
    """Unlike under `runpy`, the script stays `__main__` for its threads and exit handlers."""
    path = os.path.abspath(argv[0])
    sys.argv[:] = argv
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(script).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    exec(loader.source_to_code(loader.get_data(path), path), vars(script))


@dataclasses.dataclass
class _Launch:
    devices: int | None
    strict: bool
    #: The file to which child processes add their reports.
    reports: str

    def install(self) -> None:
        """Starts no backend, so the script may still choose its GPUs or join a process group."""
        Router.is_always_strict, History.of_process = self.strict, {}
        if self.devices:
            jaxsync.use_cpu_devices(self.devices)
            Router.default_ids = list(range(self.devices))
        for home in (nn.parallel, sys.modules["torch.nn.parallel.data_parallel"]):
            vars(home).update(DataParallel=DataParallel, data_parallel=data_parallel)
        for home in (nn.parallel, nn.parallel.distributed):
            vars(home).update(DistributedDataParallel=DistributedDataParallel)
        vars(nn).update(DataParallel=DataParallel)
        # A spawned child unpickles this data before it imports the script.
        prepare = multiprocessing.spawn.get_preparation_data
        multiprocessing.spawn.get_preparation_data = lambda name: {**prepare(name), "launch": self}
        multiprocessing.util.register_after_fork(self, _Launch.report_at_exit)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.install()
        self.report_at_exit()

    def report_at_exit(self) -> None:
        def report() -> None:
            with contextlib.suppress(FileNotFoundError):  # the parent has ended first
                file = os.open(self.reports, os.O_WRONLY | os.O_APPEND)
                os.write(file, _report().encode())

        History.of_process = {}
        multiprocessing.util.Finalize(None, report, exitpriority=0)  # children skip `atexit`


def _launch_again_with(options: list[str], script: str) -> None:
    """Where the script starts `python script`, it gets this launcher in between."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def relaunch(self: Any, args: Any, *others: Any, **settings: Any) -> None:
        is_python = isinstance(args, list | tuple) and len(args) > 1 and args[0] == sys.executable
        if is_python and os.path.realpath(args[1]) == script:
            args = [args[0], "-m", "torch_bridge", *options, *args[1:]]
        start(self, args, *others, **settings)

    subprocess.Popen.__init__ = relaunch  # type: ignore[method-assign]


def _report() -> str:
    rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
    return "".join(
        f"torch_bridge{rank}: "
        f"{history.report(whole_run=True) if history.total else f'No call of {name} ended.'}\n"
        for history, name in (History.of_process or {}).items()
    )


def _print_reports(of_children: Any, process: int) -> None:
    if os.getpid() == process:
        with contextlib.suppress(OSError, ValueError):  # it may be closed
            sys.stdout.flush()
        with of_children:
            sys.stderr.write(_report() + of_children.read() or _NOTHING_RAN)
