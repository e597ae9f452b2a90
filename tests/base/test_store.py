"""Whatever happens to the store costs only time."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import agree, only, pair, python
from torch import nn

import stepfold
from stepfold.base.store import Store


def builds(width=256, **options):
    """Run a new model, with new weights, and return how many builds that took."""
    fast, reference = pair(nn.Linear(width, width), backend="onnxruntime", **options)
    for x in torch.randn(2, 3, width):
        agree(fast, reference, lambda model, x=x: model(x))
    return only(fast).builds


def test_checkpoints_of_one_architecture_share_graphs_that_hold_no_weights(store):
    assert [builds(), builds(128), builds(), builds(128)] == [1, 1, 0, 0]
    assert sum(path.stat().st_size for path in store.iterdir()) < 20_000


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-1] + b"?", lambda _: b""])
def test_damaged_entries_are_rebuilt(store, damage):
    builds()
    for path in store.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [builds(), builds()] == [1, 0]


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert builds(cache_dir=tmp_path / "file" / "store") == 1


def test_a_full_disk_leaves_nothing_behind(store, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("stepfold.base.store.os.replace", full)
        assert builds() == 1
    assert not list(store.iterdir())


def test_an_upgraded_exporter_builds_again(monkeypatch):
    builds()
    monkeypatch.setattr("stepfold.backends.reexport.version", lambda _: "99")
    assert builds() == 1


def test_eviction_takes_the_least_recently_used_and_only_its_own_files(store, monkeypatch):
    monkeypatch.setenv("STEPFOLD_CACHE_GB", "3.5e-6")
    entries = Store()
    for age, key in enumerate("abc"):
        entries.put(key, bytes(1000))
        os.utime(store / f"{key}.stepfold", (age, age))
    for name in ("notes.txt", "killed.stepfold-partial"):
        (store / name).write_bytes(bytes(5000))
        os.utime(store / name, (0, 0))
    entries.get("a")
    entries.put("d", bytes(1000))
    assert sorted(path.stem for path in store.iterdir()) == ["a", "c", "d", "notes"]

    monkeypatch.setenv("STEPFOLD_CACHE_GB", "lots")
    with pytest.raises(stepfold.StepfoldError, match="STEPFOLD_CACHE_GB"):
        Store()


REQUEST = """
import torch, stepfold, helpers
torch.set_grad_enabled(False)
{}
fast, reference = helpers.pair(helpers.Denoiser(), backend="onnxruntime")
helpers.sample(fast, 0)
helpers.agree(fast, reference, lambda model: helpers.sample(model, 1))
print(helpers.only(fast).builds)
"""


@pytest.mark.slow
def test_killed_concurrent_and_later_processes(store):
    with pytest.raises(AssertionError):
        python(REQUEST.format("import os; os.replace = lambda *_: os.kill(os.getpid(), 9)"))
    with ThreadPoolExecutor(2) as pool:
        counts = list(pool.map(lambda seed: int(python(REQUEST.format(""), PYTHONHASHSEED=seed)), "12"))
    assert 1 <= max(counts) <= 3
    assert int(python(REQUEST.format(""), PYTHONHASHSEED="3")) == 0
