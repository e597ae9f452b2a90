"""What only a real GPU can show."""

import copy
import gc

import pytest
import torch
from helpers import Denoiser, Function, agree, error, only, pair, sample
from torch import nn

import stepfold

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]


@pytest.fixture(params=["torch", "inductor"])
def backend(request):
    return request.param


def noise(*shape):
    return torch.randn(*shape, device="cuda")


def test_weights_that_leave_the_gpu_and_come_back_elsewhere(backend):
    fast, reference = pair(nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()).cuda(), backend=backend)
    squatters = []
    for x in noise(4, 2, 1024):
        agree(fast, reference, lambda model, x=x: model(x))
        before = torch.cuda.memory_allocated()
        fast.cpu()
        assert torch.cuda.memory_allocated() <= before - fast[0].weight.nbytes
        squatters.append(noise(1024, 1024))
        fast.cuda()
    assert (only(fast).provider, only(fast).checks) == ("CUDA graph", 1)


def test_one_edited_value_in_a_large_weight_is_noticed():
    fast, reference = pair(nn.Linear(1024, 1024).cuda(), backend="torch")
    x = noise(2, 1024)
    for i in range(3):
        for model in (fast, reference):
            model.weight.data[1000, i] += 50
        agree(fast, reference, lambda model: model(x))
    assert only(fast).checks == 3


def test_the_random_stream_is_the_originals():
    fast, reference = pair(Function(lambda m, x: m.layer(x) + torch.randn_like(x)).cuda(), backend="torch")
    for seed, x in enumerate(noise(3, 2, 8)):
        agree(fast, reference, lambda model, x=x, seed=seed: torch.manual_seed(seed) and model(x) + noise(8))


def test_a_kernel_that_waits_for_the_host_leaves_the_gpu_usable():
    fast, reference = pair(
        Function(lambda m, x: torch.linalg.inv(m.layer(x) + 9 * m.eye), eye=torch.eye(8).cuda()).cuda()
    )
    for x in noise(3, 8, 8):
        agree(fast, reference, lambda model, x=x: model(x))
    assert only(fast).provider == "CUDA"
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    other, reference = pair(Denoiser().cuda())
    agree(other, reference, lambda model: sample(model, 0, device="cuda") + noise(1) * 0)
    assert only(other).provider == "CUDA graph"


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_a_timestep_on_the_host_is_hoisted(backend, cuda_graphs):
    fast, reference = pair(Denoiser().cuda(), backend=backend, cuda_graphs=cuda_graphs)

    def request(model):
        torch.manual_seed(seed)
        x, prompt = noise(2, 6, 16), noise(2, 5, 16)
        for t in range(4):
            x = model(x, torch.tensor(t), prompt)
        return x

    for seed in range(8):  # noqa: B007
        assert error(request(fast), request(reference)) < 1e-4
    assert set(only(fast).parts) == {"conditioning", "timestep", "step"}


def test_a_stage_inside_the_callers_own_capture_runs_the_original():
    fast, reference = pair(nn.Linear(8, 8).cuda())
    x, graph = noise(2, 8), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    x.add_(1)
    graph.replay()
    assert error(y, reference(x)) < 1e-5


def test_restore_frees_the_graphs_memory():
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.SiLU(), nn.Conv2d(64, 64, 3)).cuda().eval()
    x = noise(16, 64, 256, 256)
    copy.deepcopy(model)(x)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    stepfold.accelerate(model, strict=True, progress=False)(x)
    assert only(model).provider == "CUDA graph"
    stepfold.restore(model)
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < before + x.nbytes


def test_single_precision_convolutions_pass_under_tf32_and_follow_its_switch():
    layers = [layer for _ in range(6) for layer in (nn.Conv2d(64, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.SiLU())]
    fast, reference = pair(nn.Sequential(*layers).cuda(), backend="torch")
    for allowed, limit in ((True, 3e-3), (False, 2e-5)):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            for x in noise(2, 2, 64, 32, 32):
                agree(fast, reference, lambda model, x=x: model(x), limit)


def test_a_graph_outlives_another_of_its_pipeline():
    """A product with a long sum uses cuBLAS's workspace, which some versions of torch free along with any graph."""
    fast, reference = pair(nn.Linear(2**16, 16).cuda().half(), backend="torch")
    for rows in (16, 24):
        fast(noise(rows, 2**16).half())
    routes = fast.forward.router.routes
    routes.drop(list(routes.values())[:1])
    gc.collect()
    torch.cuda.empty_cache()
    bystanders = [torch.ones(2**23, device="cuda") for _ in range(4)]
    x = noise(24, 2**16).half()
    agree(fast, reference, lambda model: model(x), 1e-2)
    assert only(fast).provider == "CUDA graph" and all(item.eq(1).all() for item in bystanders)


def test_a_capture_takes_no_second_copy_of_the_weights():
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(16))).cuda().eval()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    stepfold.accelerate(model, strict=True, progress=False)(noise(2, 4096))
    assert only(model).engine_calls == 1
    assert torch.cuda.max_memory_allocated() < before + 8 * model[0].weight.nbytes
