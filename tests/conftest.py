import gc
import math
import os

import fake_cuda
import pytest
import torch

# Importing the backends turns the runtimes' telemetry off before any test imports one.
from stepfold.backends import BUILD_SECONDS, aten
from stepfold.backends.cuda.graphs import _Graphed
from stepfold.cli import cap_hub_timeout
from stepfold.runtime.check import Checker

cap_hub_timeout()

# Captures make millions of objects, and at the default threshold a worker keeps searching them all.
gc.set_threshold(100_000)

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--write-docs", action="store_true", help="rewrite the table in docs/models.md")


class RootIsNoPackage:
    """The root's __init__.py is for ComfyUI. pytest would import it, and put the folder above on the path."""

    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path) if path == parent.config.rootpath else None


def pytest_configure(config):
    config.pluginmanager.register(RootIsNoPackage())


@pytest.fixture(autouse=True)
def small_heap():
    """A collection, or a search for borrowers, would go through all that earlier tests have left, for a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Every test has an empty store, a seeded random stream, and gradients off."""
    monkeypatch.setenv("STEPFOLD_CACHE", str(tmp_path / "store"))
    torch.manual_seed(0)
    with torch.no_grad():
        yield tmp_path / "store"


@pytest.fixture(autouse=True)
def engines_stay(monkeypatch):
    """`auto` would give a tiny stage back to the original, or try other backends, whenever the machine is busy."""
    for name in BUILD_SECONDS:
        monkeypatch.setitem(BUILD_SECONDS, name, (1e6, 0))
    monkeypatch.setattr("stepfold.runtime.check.EAGER_MARGIN", (1, math.inf))


@pytest.fixture(autouse=True)
def no_retreats(request, monkeypatch):
    """An engine that gives up a kernel or a backend still gives the right result, so nothing else would notice."""
    taken, retreat = [], Checker._retreat
    monkeypatch.setattr(Checker, "_retreat", lambda *args: taken.append(retreat(*args)) or taken[-1])
    yield
    assert request.node.get_closest_marker("retreats") or not any(taken), taken


@pytest.fixture
def tf32_products():
    """Allow TF32 by torch's newer switch, after which the older one raises if it is read."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


@pytest.fixture
def graphs(monkeypatch):
    """Run the torch backend under stand-in CUDA graphs, and return the wrappers that it makes."""
    fake_cuda.install(monkeypatch)
    made, load = [], aten.load

    def graphed(job, artifact):
        if not job.runtime.cuda_graphs:
            return load(job, artifact)
        made.append(_Graphed(load(job, artifact), job))
        return made[-1]

    monkeypatch.setattr(aten, "load", graphed)
    return made
