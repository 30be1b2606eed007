"""From a built model to the end of its first step with AdamW, beside the last release.

Each is one new process: with nothing cached, and when the script is run again. The release has no
cache, so it runs once.
"""

import argparse
import functools
import tempfile

from benchmarks.support.worker import RELEASE, Worker, checkout
from benchmarks.support.workloads import bert, classifier, with_adamw

MODELS = {
    "bert": functools.partial(with_adamw, bert, 12, 128, 8, 32),
    "resnet50": functools.partial(with_adamw, classifier, "resnet50", 8, 64),
}
LIBRARIES = {"trainer": "jaxsync", "wrapper": "wrapper"}


def first_seconds(*args: object, **options: str) -> float:
    (worker := Worker(*args, **options)).finish()
    return worker.first_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="bert, or any of torchvision's")
    parser.add_argument("--only", choices=LIBRARIES, help="default: both")
    parser.add_argument("--commit", default=RELEASE, help="default: the last release")
    args = parser.parse_args()
    with checkout(args.commit) as code:
        for name in [args.only] if args.only else LIBRARIES:
            for model in args.models:
                work = MODELS.get(model, functools.partial(with_adamw, classifier, model, 8, 64))
                then = first_seconds(LIBRARIES[name], work, code=code)
                print(f"{name}, {model}, {args.commit}: {then:.1f} s", flush=True)
                with tempfile.TemporaryDirectory() as cache:
                    for run in ("nothing cached", "run again"):
                        now = first_seconds(LIBRARIES[name], work, cache=cache)
                        print(f"  {run}: {now:.1f} s, ratio {now / then:.2f}", flush=True)


if __name__ == "__main__":
    main()
