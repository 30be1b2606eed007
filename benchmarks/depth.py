"""The first step of a stack of small layers, and of one that is ten times as deep."""

from benchmarks.support.worker import Worker
from benchmarks.support.workloads import DEPTHS

if __name__ == "__main__":
    seconds = []
    for row in DEPTHS:
        worker = Worker("jaxsync", row)
        worker.finish()
        seconds.append(worker.first_seconds)
        print(f"{row}: {worker.first_seconds:.1f} s", flush=True)
    print(f"Ratio: {seconds[1] / seconds[0]:.1f}")
