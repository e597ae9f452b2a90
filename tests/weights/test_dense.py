"""Every write to a weight is noticed, and the weight stays as usable as it was."""

import contextlib
import copy
import gc
import io
import itertools
import mmap
import os
import pickle
import signal
import sys
import threading
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from helpers import agree, pair
from safetensors.torch import load_file, save_file
from torch import nn

import stepfold
from stepfold.base.tensors import address, digest
from stepfold.weights import dense, marks
from stepfold.weights.dense import Weights, release

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def from_safetensors(tensor, path):
    save_file({"weight": tensor}, path)
    return load_file(path)


def from_pickle(tensor, path, mapped=True):
    torch.save({"weight": tensor}, path)
    return torch.load(path, mmap=mapped)


SOURCES = {
    "heap": lambda tensor, path: {"weight": tensor},
    "read": lambda tensor, path: from_pickle(tensor, path, mapped=False),
    "mapped": from_pickle,
    "safetensors": from_safetensors,
}


@pytest.fixture(params=SOURCES)
def state(request, tmp_path):
    """A state dict that its loader still holds."""
    return SOURCES[request.param](torch.randn(4, 4), tmp_path / "weights")


@pytest.fixture
def weight(state):
    return nn.Parameter(state["weight"])


@pytest.fixture
def hashed(monkeypatch):
    sizes = []
    monkeypatch.setattr(dense, "digest", lambda data: sizes.append(len(data)) or digest(data))
    return sizes


def is_quick(weights, hashed):
    assert weights.unchanged()
    hashed.clear()
    return weights.unchanged() and not hashed


def in_inference_mode(weight):
    with torch.inference_mode():
        weight.data.add_(1)


EDITS = {
    "data": lambda w: w.data[1, 2].add_(1),
    "inference mode": in_inference_mode,
    "out": lambda w: torch.ones(4, 4, out=w.data),
    "foreach": lambda w: torch._foreach_add_([w.data], 1),
    "numpy": lambda w: w.detach().numpy().fill(1),
    "storage": lambda w: w.untyped_storage().fill_(0),
    "storage item": lambda w: w.untyped_storage().__setitem__(3, 255),
    "storage slice": lambda w: w.untyped_storage()[:8].fill_(0),
    "set": lambda w: w.set_(torch.ones(4, 4)),
    "transpose": lambda w: w.t_(),
    "type": lambda w: setattr(w.requires_grad_(False), "data", w.data.view(torch.int32)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_noticed_without_moving_or_hashing_the_weight(weight, edit, hashed):
    place, weights = address(weight), Weights([weight])
    before = list(weights.digests)
    assert is_quick(weights, hashed)
    assert address(weight) == place
    EDITS[edit](weight)
    assert [weights.unchanged(), weights.unchanged()] == [False, False]
    assert weights.digests == before != Weights([weight]).digests


def test_an_engine_follows_mapped_weights_without_reading_them(tmp_path, hashed):
    fast, reference = pair(nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512)))
    save_file(reference.state_dict(), tmp_path / "weights")
    fast.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    places = list(map(address, fast.parameters()))
    for _ in range(2):
        for model in (fast, reference):
            model[1].weight.data[0].add_(1)
        for x in torch.randn(4, 3, 8):
            hashed.clear()
            agree(fast, reference, lambda model, x=x: model(x))
        assert not hashed
    assert list(map(address, fast.parameters())) == places


def test_digests_are_what_exported_files_record():
    tensor = torch.arange(6.0).view(2, 3)
    content = digest(tensor.flatten().view(torch.uint8))
    assert Weights([tensor.t()]).digests == [(content, torch.float32, 0, (1, 3), torch.Size([3, 2]))]


BORROWERS = {
    "numpy": lambda w: w.detach().numpy(),
    "numpy of a view": lambda w: w.detach()[1].numpy()[1:],
    "dlpack to numpy": lambda w: np.from_dlpack(w.detach()),
    "dlpack to torch": lambda w: torch.from_dlpack(w.detach()),
    "dlpack of the weight itself": lambda w: torch.from_dlpack(w.requires_grad_(False)),
}


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("borrow", BORROWERS)
def test_lent_memory_is_hashed_until_it_is_given_back(weight, borrow, early, hashed):
    weights = None if early else Weights([weight])
    view = BORROWERS[borrow](weight)
    if isinstance(view, np.ndarray) and not view.flags.writeable:
        pytest.skip("this NumPy cannot write through DLPack")
    weights = weights or Weights([weight])
    assert not is_quick(weights, hashed)
    view[0] += 1
    assert not weights.unchanged()
    del view
    assert is_quick(Weights([weight]), hashed)


def test_a_numpy_view_is_found_among_frozen_objects(weight):
    view = weight.detach().numpy()
    gc.freeze()
    try:
        weights = Weights([weight])
    finally:
        gc.unfreeze()
    view.fill(1)
    assert not weights.unchanged()


@pytest.mark.parametrize("kind", ["array", "mapped array", "buffer", "slice"])
def test_memory_that_an_array_owns_follows_it(kind, tmp_path):
    np.save(tmp_path / "array.npy", np.zeros(4, np.float32))
    array = np.load(tmp_path / "array.npy", mmap_mode=None if kind == "array" else "c")
    tensor = torch.frombuffer(array, dtype=torch.float32) if kind == "buffer" else torch.from_numpy(array)
    if kind == "slice":
        tensor = torch.empty(0).set_(tensor.untyped_storage()[:8])
    weights = Weights([tensor])
    assert weights.unchanged()
    array[0] = 1
    assert tensor[0] == 1
    assert not weights.unchanged()


@pytest.mark.skipif(sys.platform != "linux", reason="other C++ libraries lay a closure out in other ways")
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("mapped", [False, True])
def test_an_array_that_only_torch_can_write_to_is_not_hashed(mapped, tmp_path, hashed):
    np.save(tmp_path / "array.npy", np.zeros(4, np.float32))
    tensor = torch.from_numpy(np.load(tmp_path / "array.npy", "r")[1:] if mapped else np.zeros(4))
    weights = Weights([tensor])
    assert is_quick(weights, hashed)
    if not mapped:
        array = tensor.numpy()
        assert weights.unchanged()
        array[0] = 1
        assert not weights.unchanged()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not list a process's mappings")
def test_a_checkpoint_mapped_for_sharing_follows_its_file(tmp_path):
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        first = from_pickle(torch.zeros(4), tmp_path / "weights")["weight"]
        second = torch.load(tmp_path / "weights", mmap=True)["weight"]
    weights = Weights([first])
    second.add_(1)
    assert not weights.unchanged()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not list a process's mappings")
def test_a_mapping_lasts_as_long_as_its_weights(tmp_path):
    def is_mapped():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return str(tmp_path / "weights") in maps.read()

    weights = Weights([from_safetensors(torch.ones(4), tmp_path / "weights")["weight"]])
    weights.tensors[0].add_(1)
    assert not weights.unchanged()
    assert is_mapped()
    del weights
    assert not is_mapped()


def test_reading_is_no_change(weight, hashed):
    weights, _view = Weights([weight]), {"an engine's": weight.t()}
    torch.save(weight, io.BytesIO())
    for twin in (pickle.loads(pickle.dumps(weight)), copy.deepcopy(weight)):
        assert torch.equal(twin, weight)
        twin.add_(1)
    weight.data_ptr()
    assert is_quick(weights, hashed)


@pytest.mark.parametrize("looks", [True, False])
@pytest.mark.parametrize("size", [0, 16, 4096])
def test_a_weight_can_be_resized_and_filled_again(size, looks):
    weight, values = torch.ones(4, 4), torch.ones(4, 4)
    weights = Weights([weight])
    for same in (True, False):
        weight.untyped_storage().resize_(size)
        assert not (looks and weights.unchanged())
        weight.untyped_storage().resize_(values.nbytes)
        weight.copy_(values if same else values + 1)
        assert weights.unchanged() == same


def in_a_child(action):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@needs_fork
@pytest.mark.parametrize("moment", ["before", "after", "sent"])
def test_a_write_by_another_process_is_noticed(weight, moment):
    weights = Weights([weight.share_memory_() if moment == "before" else weight])
    if moment == "sent":
        pickle.loads(ForkingPickler.dumps(weight))
    else:
        weight.share_memory_()
    assert weights.unchanged()
    assert weight.is_shared()
    in_a_child(lambda: weight.data.add_(1))
    assert not weights.unchanged()


@needs_fork
def test_shared_weights_stay_shared_on_a_system_with_no_list_of_mappings(tmp_path, monkeypatch):
    monkeypatch.setattr(marks, "Path", lambda path: tmp_path / "absent")
    weights = Weights([weight := torch.zeros(2**15).share_memory_()])
    assert weights.unchanged()
    in_a_child(lambda: weight.numpy().fill(1))
    assert not weights.unchanged() and weight.all()


@needs_fork
def test_a_fork_does_not_inherit_another_threads_lock():
    holding, done = threading.Event(), threading.Event()

    def hold():
        with dense._Registry.lock:
            holding.set()
            done.wait()

    threading.Thread(target=hold).start()
    holding.wait()
    try:
        in_a_child(lambda: Weights([torch.ones(2)]))
    finally:
        done.set()


def test_ctrl_c_loses_no_edit():
    weight, left = torch.zeros(4), 0

    def interrupt(frame, event, _):
        nonlocal left
        left -= event in ("call", "c_return") and "stepfold" in frame.f_globals.get("__name__", "")
        if not left:
            raise KeyboardInterrupt

    for moment in itertools.count(1):
        weights, other, left = Weights([weight]), Weights([weight]), moment
        weight.data.add_(1)
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            weights.unchanged()
        sys.setprofile(None)
        assert not torch.is_inference_mode_enabled()
        assert not other.unchanged()
        assert not weights.unchanged()
        if left > 0:
            break


def test_former_data_is_watched_for_as_long_as_it_lives():
    weight = nn.Parameter(torch.ones(4))
    weights, former = Weights([weight]), weight.data
    weight.data = former.clone()
    assert weights.unchanged()
    assert weights.unchanged()
    former.add_(1)
    assert not weights.unchanged()
    storage = weakref.ref(former.untyped_storage())
    del former
    assert storage() is None


def test_moving_away_and_back_is_no_change(hashed):
    model = nn.Linear(4, 4)
    weights = Weights(list(model.parameters()))
    model.double()
    assert not weights.unchanged()
    model.float()
    assert is_quick(weights, hashed)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its storages have no slot for a materializer")
def test_the_better_kind_of_mark_is_in_use():
    assert type(marks.marks()) is marks.Materializer


def test_one_array_does_not_get_the_other_weights_hashed(hashed):
    array = np.ones(1)
    weights = Weights([torch.ones(64), torch.from_numpy(array)])
    hashed.clear()
    assert weights.unchanged()
    assert hashed == [8]


def test_released_weights_have_no_mark_and_are_still_watched(weight):
    weights = Weights([weight])
    release([weight, torch.ones(1), torch.eye(2).to_sparse()])
    assert not marks.marks().has(weight.untyped_storage())
    assert weights.unchanged()
    weight.data.add_(1)
    assert not weights.unchanged()


def test_restore_takes_the_marks_off():
    fast, reference = pair(nn.Linear(4, 4))
    agree(fast, reference, lambda model: model(torch.ones(4)))
    assert marks.marks().has(storage := fast.weight.untyped_storage())
    stepfold.restore(fast)
    assert not marks.marks().has(storage)


def test_a_kind_of_mark_that_breaks_a_write_after_a_resize_is_not_used(monkeypatch):
    """Copy-on-write does that in torch 2.13."""
    resize, fill, broken = torch.UntypedStorage.resize_, torch.Tensor.fill_, []

    def resize_and_break(storage, size):
        broken.append(marks.CopyOnWrite().has(storage))
        return resize(storage, size)

    def write(tensor, value):
        if any(broken):
            raise RuntimeError("INTERNAL ASSERT FAILED")
        return fill(tensor, value)

    monkeypatch.setattr(marks, "Materializer", marks.Marks)
    monkeypatch.setattr(torch.UntypedStorage, "resize_", resize_and_break)
    monkeypatch.setattr(torch.Tensor, "fill_", write)
    assert type(marks.marks.__wrapped__()) is marks.Marks and any(broken)


def test_a_torch_of_unknown_layout_is_still_right(state, monkeypatch, caplog):
    monkeypatch.setattr(marks, "_fields", lambda: None)
    with caplog.at_level("INFO", "stepfold"):
        kind = marks.marks.__wrapped__()
    monkeypatch.setattr(dense, "marks", lambda: kind)
    assert "cannot watch" in caplog.text
    weights = Weights([state["weight"]])
    assert weights.unchanged()
    state["weight"].data.add_(1)
    assert not weights.unchanged()
