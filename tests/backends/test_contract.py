"""The contract that every backend keeps, on every device at hand."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Denoiser, Function, agree, error, only, pair, sample

import stepfold
from stepfold import backends
from stepfold.base.options import Runtime

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=[NO_GPU, pytest.mark.gpu])]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=backends.NAMES)
def backend(request, device):
    try:
        backends.get(request.param).probe(torch.device(device), Runtime.parse())
    except stepfold.StepfoldError as reason:
        pytest.skip(str(reason))
    return request.param


@pytest.fixture
def mix(backend, device):
    body = Function(lambda m, a, b: m.layer(a) - 2 * b)
    return *pair(body.to(device), backend=backend), lambda *shape: torch.randn(*shape, device=device)


def test_a_loop_is_split_and_a_second_model_builds_nothing(backend, device):
    for builds in (True, False):
        fast, reference = pair(Denoiser().to(device), backend=backend)
        stepfold.warmup(fast, lambda seed, fast=fast: sample(fast, seed, device=device))
        agree(fast, reference, lambda model: sample(model, 50, device=device))
        stage = only(fast)
        assert stage.parts == dict.fromkeys(("conditioning", *["timestep"] * (device == "cpu"), "step"), backend)
        assert (stage.backend, bool(stage.builds)) == (backend, builds and backend != "torch")
        assert stage.work_saved > 0.1


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"], indirect=True)
def test_complex_weights_inputs_and_results(backend, device):
    table = torch.randn(4, dtype=torch.complex64, device=device)
    body = Function(lambda m, x, z: torch.view_as_complex(m.layer(x).unflatten(-1, (4, 2))) * m.table * z, table=table)
    fast, reference = pair(body.to(device), backend=backend)
    for x in torch.randn(2, 3, 8, device=device):
        z = torch.randn(3, 4, dtype=torch.complex64, device=device)
        agree(fast, reference, lambda model, x=x, z=z: torch.view_as_real(model(x, z)))
    assert only(fast).backend == backend


def test_strided_offset_and_aliased_inputs(mix):
    fast, reference, noise = mix
    for _ in range(2):
        a, b = noise(8, 8), noise(17, 16)
        for inputs in ((a, a + 1), (a.t(), b[1::2, ::2]), (b[9:, 8:], a[:1].expand(8, 8)), (a, a), (a, a.t())):
            agree(fast, reference, lambda model, inputs=inputs: model(*inputs))


def test_results_belong_to_the_caller_and_inputs_may_be_edited(mix):
    fast, reference, noise = mix
    a, b = noise(8, 8), noise(8, 8)
    kept, expected = [], []
    for _ in range(3):
        fast(a, b).zero_()
        before = a.clone()
        kept.append(agree(fast, reference, lambda model: model(a, b)))
        expected.append(reference(a, b))
        assert torch.equal(a, before)
        a.data.add_(1)
    assert error(torch.stack(kept), torch.stack(expected)) < 1e-5


def test_four_threads_with_different_shapes(mix):
    fast, reference, noise = mix

    @torch.no_grad()
    def work(rows):
        inputs = [(noise(rows, 8), noise(rows, 8)) for _ in range(30)]
        return max(error(fast(*item), reference(*item)) for item in inputs)

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(work, (2, 3, 5, 8))) < 1e-5
    assert (only(fast).engine_calls, only(fast).eager_calls) == (120, 0)


def test_new_sizes_and_weights_cost_no_more_builds(mix):
    fast, reference, noise = mix
    builds = []
    for rows in range(2, 8):
        a, b = noise(rows, 8), noise(rows, 8)
        for model in (fast, reference):
            model.layer.weight.data[0, 0] += 1
        for _ in range(2):
            agree(fast, reference, lambda model, a=a, b=b: model(a, b))
            a.mul_(2)
        builds.append(only(fast).builds)
    assert builds[-1] == builds[1]


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 1e-2), (torch.bfloat16, 8e-2)])
def test_half_types_keep_their_dtype(backend, device, dtype, limit):
    fast, reference = pair(Function(lambda m, x: m.layer(x).tanh()).to(device, dtype), backend=backend)
    for x in torch.randn(2, 4, 8, device=device).to(dtype):
        assert agree(fast, reference, lambda model, x=x: model(x), limit).dtype == dtype


def test_awkward_operations_and_results(backend, device):
    def body(m, x, flag):
        tiny = (x * 0) / (x * 0 + 1e-15)  # NaN if the epsilon is optimised away
        y = (m.layer(x) + tiny).squeeze(0)  # not of size 1
        return {"y": y, "again": y, "input": x, "mask": x > 0, "double": (x.double().cos() * flag).sum(), "none": None}

    fast, reference = pair(Function(body).to(device), backend=backend)
    for i in range(5):
        inputs = torch.randn(3, 8, device=device), torch.tensor(i, device=device)
        torch.testing.assert_close(fast(*inputs), reference(*inputs))
    assert only(fast).engine_calls == (5 if backend == "torch" else 3)


def test_low_memory_reads_the_weights_in_place(backend, device):
    fast, reference = pair(torch.nn.Linear(1024, 1024).to(device), backend=backend, memory="low")
    for x in torch.randn(2, 4, 1024, device=device):
        agree(fast, reference, lambda model, x=x: model(x))
    assert only(fast).extra_bytes < 0.15 * fast.weight.nbytes
