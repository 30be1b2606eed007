"""Runs benchmarks, each in a process of its own. Options after one name go to that benchmark."""

import subprocess
import sys

NAMES = (
    "train_step",
    "against",
    "contrastive",
    "wrapper",
    "ranks",
    "batch_norm",
    "synchronization",
    "overhead",
    "sharding",
    "first_step",
    "depth",
    "text",
    "memory",
    "scaling",
    "conv_sweep",
    "convert_cost",
    "saving",
)


def main(name: str = "", *options: str) -> None:
    groups = {
        "": ("train_step", "against", "first_step", "contrastive", "wrapper", "ranks"),
        "all": NAMES,
    }
    if name not in (*groups, *NAMES):
        sys.exit(f"There is no benchmark {name!r}. Choose from {', '.join(NAMES)}, or all.")
    for chosen in groups.get(name, (name,)):
        print(f"\n# {chosen}", flush=True)
        if code := subprocess.call([sys.executable, "-m", f"benchmarks.{chosen}", *options]):
            sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
