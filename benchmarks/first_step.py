"""From `convert` to the end of ResNet-18's first step, with a cold and a warm compilation cache."""

import os
import tempfile

from benchmarks.support.worker import Worker

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        for state in ("cold", "warm"):
            worker = Worker("jaxsync", "resnet18")
            print(f"{state} cache: {worker.first_seconds:.1f} s")
            worker.finish()
