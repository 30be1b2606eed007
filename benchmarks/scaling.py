"""Time and peak memory of a ResNet-18 step at ten times the batch."""

from benchmarks.support.timing import compare_two
from benchmarks.support.worker import Worker

if __name__ == "__main__":
    workers = {f"batch {32 * n}": Worker("jaxsync", "resnet18", repeat=n) for n in (10, 1)}
    compare_two(workers, rounds=3, repeats=2)
    for name, worker in workers.items():
        print(f"{name}: {worker.finish():.0f} MB at the peak")
