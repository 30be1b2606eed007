"""The code in the README, the manual and the docstrings runs."""

import ast
import doctest
import importlib
import pkgutil
import re
import textwrap
from pathlib import Path

import pytest
from flax import nnx
from small_run import output_of, start_python

import jaxsync
import torch_bridge
from torch_bridge._base import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return "\n".join(map(textwrap.dedent, blocks))


WITHOUT_DOWNLOAD = """
import jaxsync, timm
jaxsync.use_cpu_devices(2)
create = timm.create_model
timm.create_model = lambda name, pretrained, **options: create(name, **options)
"""


def test_the_readme_trains(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    output = output_of(start_python("-W", "error", "-c", WITHOUT_DOWNLOAD + code_of(PAGES[0])))
    first, _, last = map(float, re.findall(r"epoch \d/3: loss (\S+)", output))
    assert last < first


@pytest.mark.parametrize("page", list(filter(code_of, PAGES[1:])), ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_NTASKS", raising=False)
    monkeypatch.setattr(registry, "_lowerings", dict(registry._lowerings))
    monkeypatch.setattr(registry, "_built_in", set(registry._built_in))
    exec(compile(code_of(page), page.name, "exec"), {"__name__": page.stem})


@pytest.mark.parametrize("package", [jaxsync, torch_bridge], ids=lambda p: p.__name__)
def test_docstrings(package):
    runner = doctest.DocTestRunner()
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        module = importlib.import_module(found.name)
        # From the source, since `doctest` skips what names another module as its own.
        for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (
                text := ast.get_docstring(node)
            ):
                names = {"nnx": nnx, **vars(module)}
                runner.run(doctest.DocTestParser().get_doctest(text, names, node.name, None, 0))
    assert runner.tries > 0
    assert runner.failures == 0


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
