"""Installs the committed project into fresh environments outside the checkout, and uses it there.

Each check downloads its own dependencies, which is several GB where torch is among them.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

WITHOUT_TORCH = """
trainer.save("run")
trainer.restore("run")
jaxsync.DataParallel(jaxsync.convert_model(model))(np.ones((3, 4)))
try:
    import torch_bridge
except ModuleNotFoundError as error:
    assert "`torch` extra" in str(error)
else:
    raise SystemExit("torch is installed")
"""


class Environment:
    def __init__(self, folder, python):
        self.folder = folder
        subprocess.run([python, "-m", "venv", folder / "venv"], check=True)

    def python(self, *args, cwd=None):
        command = [self.folder / "venv/bin/python", *args]
        subprocess.run(command, check=True, cwd=cwd or self.folder)

    def pip(self, *args):
        self.python("-m", "pip", "--quiet", "--disable-pip-version-check", *args)

    def run_page(self, page, more=""):
        code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
        self.python("-c", f"import jaxsync; jaxsync.use_cpu_devices(2)\n{code}{more}")

    def clone(self):
        subprocess.run(["git", "clone", "--quiet", ROOT, self.folder / "clone"], check=True)
        return self.folder / "clone"

    def test(self, *pins, only="tests"):
        clone = self.clone()
        self.pip("install", f"{clone}[test]", *pins)
        versions = "import jax, flax, torch; print(*(m.__version__ for m in (jax, flax, torch)))"
        self.python("-c", versions)
        self.python("-m", "pytest", "--quiet", "--numprocesses=2", only, cwd=clone)


def built_wheel(environment):
    environment.pip("wheel", "--no-deps", "--wheel-dir", "dist", environment.clone())
    return next(environment.folder.glob("dist/*.whl"))


def wheel(environment):
    path = built_wheel(environment)
    environment.pip("install", path)
    environment.run_page("docs/index.md", WITHOUT_TORCH)
    environment.pip("install", f"{path}[examples]")
    environment.run_page("README.md")


def git(environment):
    url = ROOT.as_uri().replace("file://", "file://localhost")  # older pips want a host
    environment.pip("install", f"jaxsync[examples] @ git+{url}")
    environment.run_page("README.md")


def cuda(environment):
    path = built_wheel(environment)
    for extras in ("cuda12", "cuda13,torch"):
        environment.pip("install", "--dry-run", f"{path}[{extras}]")


def newest(environment):
    environment.test()


def oldest_torch(environment):
    environment.test("torch==2.11.*", only="tests/bridge")


#: Each check, and the Python that it needs.
CHECKS = {
    "wheel": (wheel, sys.executable),
    "git": (git, sys.executable),
    "cuda": (cuda, sys.executable),
    "newest": (newest, "python3.12"),
    "oldest-torch": (oldest_torch, sys.executable),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"of {', '.join(CHECKS)} (default: all)")
    names = parser.parse_args().checks or list(CHECKS)
    for name in names:
        if name not in CHECKS:
            parser.error(f"no check {name!r}; choose from {', '.join(CHECKS)}")
        if not shutil.which(CHECKS[name][1]):
            parser.error(f"the check {name!r} needs {CHECKS[name][1]} on the PATH")
    failed = []
    for name in names:
        check, python = CHECKS[name]
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(Environment(Path(folder), python))
            except subprocess.CalledProcessError:
                failed.append(name)
        print(f"{name}: {'failed' if name in failed else 'passed'}", flush=True)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
