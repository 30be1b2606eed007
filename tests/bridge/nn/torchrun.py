import os
import subprocess
import sys
from pathlib import Path


def torchrun(ranks, *args, **settings):
    """The output and the exit code of a launch on loopback."""
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), *Path(__file__).parents[2:4]]
    settings |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with subprocess.Popen(
        [*command, *map(str, args)],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            return process.communicate(timeout=900)[0], process.returncode
        finally:
            process.terminate()  # which ends its ranks
