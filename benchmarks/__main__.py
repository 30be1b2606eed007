"""Runs benchmarks, each in a process of its own. Options after one name go to that benchmark."""

import subprocess
import sys

NAMES = (
    "train_step",
    "against",
    "contrastive",
    "wrapper",
    "batch_norm",
    "synchronization",
    "overhead",
    "first_step",
    "scaling",
    "conv_sweep",
    "convert_cost",
)


def main(name: str = "train_step", *options: str) -> None:
    if name != "all" and name not in NAMES:
        sys.exit(f"There is no benchmark {name!r}. Choose from {', '.join(NAMES)}, or all.")
    for chosen in NAMES if name == "all" else [name]:
        print(f"\n# {chosen}", flush=True)
        if code := subprocess.call([sys.executable, "-m", f"benchmarks.{chosen}", *options]):
            sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
