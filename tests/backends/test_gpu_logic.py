"""The GPU paths' logic, with stand-ins for streams, graphs and providers."""

import threading
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import fake_cuda
import fake_mps
import onnx
import onnxruntime
import pytest
import torch
from helpers import Denoiser, Function, agree, error, only, pair, sample
from torch import nn

import stepfold
from stepfold.backends import inductor, ort
from stepfold.backends.ort import providers as ort_providers
from stepfold.backends.ort.providers import CPU, CUDA, TENSORRT
from stepfold.base import timing
from stepfold.base.lane import Lane
from stepfold.base.options import Runtime
from stepfold.base.tensors import device_digest, digest
from stepfold.capture.guards import Guards
from stepfold.graph import duplicate, is_tensor, placeholders, source, spec, to_function
from stepfold.passes import Rewrites
from stepfold.passes.device import channels_last, move_to_device
from stepfold.runtime import readback, router

GPU = torch.device("cuda", 1)


def test_graph_replays_take_new_tensors_and_leave_old_results_alone(graphs):
    fast, reference = pair(Denoiser(), backend="torch")
    results = [agree(fast, reference, lambda model, seed=seed: sample(model, seed)) for seed in range(4)]
    assert error(results[1], sample(reference, 1)) < 1e-5
    assert only(fast).provider == "CUDA graph"
    assert {len(item._recordings) for item in graphs} == {1}


def test_an_engine_that_waits_for_the_host_runs_without_a_graph(graphs):
    fast, reference = pair(Function(lambda m, x: m.layer(x)[:, x[0].abs() >= 0] * 2), backend="torch")
    for x in torch.randn(3, 2, 8):
        agree(fast, reference, lambda model, x=x: model(x))
    assert only(fast).provider == "CUDA"


def test_the_host_waits_once_a_request_and_still_notices_a_silent_edit(monkeypatch):
    monkeypatch.setattr(readback, "is_remote", lambda tensor: True)
    fast, reference = pair(Denoiser())
    for seed in range(3):
        sample(fast, seed, steps=8)
    waits, read_now = [], readback.read_now
    monkeypatch.setattr(readback, "read_now", lambda tensor: waits.append(tensor.shape) or read_now(tensor))
    monkeypatch.setattr("stepfold.base.calls.digest", None)
    agree(fast, reference, lambda model: sample(model, 9, steps=8))
    assert waits == [(2, 5, 16)]
    assert set(only(fast).parts) == {"conditioning", "step"}

    x, t, prompt = torch.randn(2, 6, 16), torch.tensor(1), torch.randn(2, 5, 16)
    for _ in range(3):
        for _ in range(2):
            agree(fast, reference, lambda model: model(x, t, prompt))
        prompt.numpy()[0, 0] += 5


def test_a_step_queued_before_the_watch_is_used_only_if_nothing_has_changed(graphs, monkeypatch):
    monkeypatch.setattr(readback, "is_remote", lambda tensor: True)
    monkeypatch.setattr(router, "MIN_WEIGHTS_TO_OVERLAP", 1)
    fast, reference = pair(Denoiser(), backend="torch")
    for seed in range(3):
        sample(fast, seed, steps=8)
    events, hold, replay = [], Guards.hold, fake_cuda.CUDAGraph.replay
    monkeypatch.setattr(Guards, "hold", lambda guards: events.append("watch") or hold(guards))
    monkeypatch.setattr(fake_cuda.CUDAGraph, "replay", lambda graph: events.append("replay") or replay(graph))
    prompt = torch.randn(2, 5, 16)
    edits = (
        lambda model: model.key.weight.data.mul_(2),
        lambda model: model.out.bias.data.add_(1),
        lambda model: setattr(model, "query", nn.Identity()),
        lambda model: prompt.numpy().__iadd__(1),
    )
    for edit in edits:
        for model in (fast, reference):
            edit(model)
        for t, x in enumerate(torch.randn(20, 2, 6, 16)):
            events.clear()
            agree(fast, reference, lambda model, x=x, t=t: model(x, torch.tensor(t), prompt))
        assert events == ["replay", "watch"]


def test_a_checked_call_on_mps_waits_for_the_device_and_not_for_a_stream(monkeypatch):
    waits = fake_mps.install(monkeypatch)
    monkeypatch.setattr(timing, "_accelerators", lambda tensors: {fake_mps.DEVICE})
    fast, reference = pair(nn.Linear(8, 8))
    agree(fast, reference, lambda model: model(torch.ones(8)))
    assert set(waits) == {"device"}


def test_a_tensor_on_mps_is_read_back_behind_an_event(monkeypatch):
    waits, tensor = fake_mps.install(monkeypatch), torch.randn(3)
    assert readback.Readback(tensor.as_subclass(fake_mps.Tensor)).digest() == digest(tensor)
    assert waits == ["event"]


def test_a_digest_made_on_the_device_sees_every_bit_and_the_order():
    data = torch.zeros(4, dtype=torch.int64)
    data[1] = -1
    variants = [data, data.flip(0), ~data, data[:3]]
    variants += [data ^ (torch.tensor(mask) << bit) for bit in range(64) for mask in ([0, 0, 1, 0], [1, 0, 1, 0])]
    assert len({device_digest(item.view(torch.uint8)) for item in [*variants, data.clone()]}) == len(variants)


def test_rewrites_for_a_gpu_leave_nothing_on_the_host_and_keep_the_values():
    body = lambda m, x, t: m.convolution(x) * torch.arange(3).add(t).mul(torch.tensor(2.0)).sum()  # noqa: E731
    fast, reference = pair(Function(body, convolution=nn.Conv2d(2, 4, 3)))
    inputs = torch.randn(1, 2, 5, 5), torch.tensor(1)
    fast(*inputs)
    graph = duplicate(fast.forward.router.latest.plan.step.graph)
    Rewrites().apply("convolution", channels_last, graph)
    tensors = [*inputs, fast.convolution.weight, fast.convolution.bias]
    (result,) = to_function(graph)(*tensors)
    assert error(result, reference(*inputs)) < 1e-6 and result.is_contiguous(memory_format=torch.channels_last)

    meta = torch.device("meta")
    assert move_to_device(graph, meta) == 0  # Its result is on the host.
    (last,) = graph.output_node().args[0]
    last.meta["spec"] = type(spec(last))(spec(last).shape, spec(last).dtype, meta)
    assert move_to_device(graph, meta)
    assert all(spec(node).device == meta for node in graph.nodes if is_tensor(node) and source(node) != "weight")
    placed = [x.to(spec(node).device) for x, node in zip(tensors, placeholders(graph), strict=True)]
    assert to_function(graph)(*placed)[0].device == meta


def test_inductor_compiles_a_repeated_block_once(monkeypatch):
    compiles, compile_ = [], inductor.standalone_compile
    monkeypatch.setattr(inductor, "standalone_compile", lambda *a, **k: compiles.append(1) or compile_(*a, **k))
    monkeypatch.setattr(inductor, "LEAST_SAVING", 20)

    def body(m, x):
        for block in m.blocks:
            x = x + block(x.sin().cos().tanh().abs().sqrt()).relu().exp()
        return x

    fast, reference = pair(Function(body, blocks=nn.ModuleList(nn.Linear(8, 8) for _ in range(9))), backend="inductor")
    for x in torch.randn(2, 3, 8):
        agree(fast, reference, lambda model, x=x: model(x))
    assert len(compiles) == 1


@pytest.fixture
def sessions(monkeypatch):
    """A GPU build of ONNX Runtime, on which the providers in `broken` do not load. Returns it."""
    fake_cuda.install(monkeypatch)
    build = SimpleNamespace(opened=[], broken=set())

    def open_session(model, options, providers, enable_fallback):
        assert not enable_fallback
        if model:
            onnx.checker.check_model(model, full_check=True)
        build.opened.append(dict(providers))
        return SimpleNamespace(get_providers=lambda: [name for name, _ in providers if name not in build.broken])

    monkeypatch.setattr(onnxruntime, "InferenceSession", open_session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(ort_providers, "_tensorrt_loads", cache(ort_providers._tensorrt_loads.__wrapped__))
    return build


def test_providers_go_in_order_with_the_device_stream_and_limits(sessions):
    runtime = Runtime.parse(workspace_gb=2, arena_gb=3)
    session, replays = ort_providers.open_session(b"", None, GPU, runtime, {}, True)
    settings, stream = sessions.opened[-1], str(runtime.lanes[GPU].stream.cuda_stream)
    assert list(settings) == session.get_providers() == [TENSORRT, CUDA, CPU] and replays
    assert (
        settings[TENSORRT].items() >= {"trt_max_workspace_size": "2000000000", "trt_cuda_graph_enable": "True"}.items()
    )
    assert (
        settings[CUDA].items()
        >= {"gpu_mem_limit": "3000000000", "device_id": "1", "use_tf32": "0", "user_compute_stream": stream}.items()
    )

    sessions.broken = {TENSORRT}
    assert ort_providers.open_session(b"", None, GPU, runtime, {}, False)[0].get_providers() == [CUDA, CPU]
    with pytest.raises(stepfold.StepfoldError, match="TensorrtExecutionProvider did not load"):
        ort_providers.open_session(b"", None, GPU, Runtime.parse(providers="tensorrt,cpu"), {}, False)
    sessions.broken = {TENSORRT, CUDA}
    with pytest.raises(stepfold.StepfoldError, match="CUDAExecutionProvider did not load"):
        ort_providers.open_session(b"", None, GPU, runtime, {}, False)


def test_the_cuda_provider_follows_torchs_newer_switch_for_tf32(sessions, tf32_products):
    ort_providers.open_session(b"", None, GPU, Runtime.parse(), {}, False)
    assert sessions.opened[-1][CUDA]["use_tf32"] == "1"


@pytest.mark.parametrize(("broken", "first"), [(set(), TENSORRT), ({TENSORRT}, CUDA)])
def test_graphs_are_written_for_the_first_provider_that_loads(sessions, broken, first):
    sessions.broken = broken
    keys = {name: ort.probe(GPU, Runtime.parse(providers=name)) for name in (TENSORRT, CUDA)}
    assert ort.probe(GPU, Runtime.parse()) == keys[first] and len(set(keys.values())) == 2
    assert ort_providers.open_session(b"", None, GPU, Runtime.parse(), {}, False)[0].get_providers()[0] == first
    assert len(sessions.opened) == 2


def test_the_tensorrt_providers_caches_are_kept_by_weights(sessions):
    def folders(identity):
        caches = ort_providers.TensorrtCaches(Runtime.parse(), GPU, identity)
        return caches, [Path(caches.settings[f"trt_{kind}_cache_path"]) for kind in ("engine", "timing")]

    caches, paths = folders("first checkpoint")
    for path in paths:
        (path / "built").write_text("data")
    caches.save()
    for identity, expected in (("first checkpoint", [True, True]), ("second checkpoint", [False, True])):
        caches, paths = folders(identity)
        assert [(path / "built").exists() for path in paths] == expected


@pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="this is the GPU build")
def test_asking_for_a_provider_that_is_not_there_is_an_error():
    with pytest.raises(stepfold.StepfoldError, match="pip install onnxruntime-gpu"):
        stepfold.accelerate(nn.Linear(2, 2), providers="cuda")


def test_a_graph_that_no_provider_can_run_is_not_blamed_on_the_libraries(sessions, monkeypatch):
    fault = onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented
    monkeypatch.setattr(onnxruntime, "InferenceSession", Mock(side_effect=fault("no kernel")))
    with pytest.raises(fault):
        ort_providers.open_session(b"", None, GPU, Runtime.parse(), {}, True)


@pytest.mark.parametrize(("provider", "last_replayed"), [(CUDA, 2), (TENSORRT, 3)])
def test_onnxruntime_graph_replays_use_fixed_buffers(provider, last_replayed, monkeypatch):
    """Another thread runs without the graph, where the provider allows that."""
    fake_cuda.install(monkeypatch)
    runners, load = [], ort.load

    def replaying(job, artifact):
        engine = load(job, artifact)
        engine._runner._replays, engine._runner._lane = True, Lane(torch.device("cpu"))
        engine._runner.provider = provider
        runners.append(engine._runner)
        return engine

    monkeypatch.setattr(ort, "load", replaying)
    fast, reference = pair(nn.Linear(8, 8).requires_grad_(False), backend="onnxruntime")
    inputs = torch.randn(5, 2, 8)
    results = [fast(x) for x in inputs[:3]]
    thread = threading.Thread(target=lambda: results.append(fast(inputs[3])))
    thread.start()
    thread.join()
    assert torch.equal(runners[0]._buffers["input_0"], inputs[last_replayed])
    assert error(torch.stack([*results, fast(inputs[4])]), reference(inputs)) < 1e-5
    assert (only(fast).engine_calls, only(fast).provider) == (5, CPU)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("side", [False, True])
@pytest.mark.parametrize("backend", ["torch", "inductor", "onnxruntime", "tensorrt"])
def test_an_engine_waits_for_a_slow_producer(backend, side):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    try:
        fast, reference = pair(nn.Linear(8, 8).to(device), backend=backend)
    except stepfold.StepfoldError as reason:
        pytest.skip(str(reason))
    for value in range(40):
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device) if side else None):
            x = torch.zeros(2, 8, device=device)
            torch.cuda._sleep(20_000_000)
            x.fill_(value)
            agree(fast, reference, lambda model, x=x: model(x))
