"""A recording's graph gives what the operations did, in place or not, and a dry run leaves the same tensors behind."""

import random

import pytest
import torch
from helpers import Function, agree, only, pair
from torch import nn
from torch.nn import functional as F

import stepfold
from stepfold.base import torch_private
from stepfold.capture.selftest import recorder_fault

VIEWS = (
    lambda x: x.t(),
    lambda x: x[1:],
    lambda x: x[:, ::2],
    lambda x: x[0].unsqueeze(0),
    lambda x: x.chunk(2, -1)[-1],
    lambda x: x.diagonal()[None],
    lambda x: x.reshape(1, -1),
    lambda x: x.contiguous(),
    lambda x: x.detach(),
    lambda x: x.unbind(1)[0][:, None],
)
EDITS = (
    lambda x, s: x.mul_(s),
    lambda x, s: x.add_(x.sin(), alpha=2),
    lambda x, s: x.fill_(s),
    lambda x, s: x.copy_(x.sum().double()),
    lambda x, s: x.masked_fill_(x > 0, 0.5),
    lambda x, s: x.__setitem__((..., 0), s),
    lambda x, s: x.__setitem__(x > 0.25, 3),
    lambda x, s: torch.cos(x.clone(), out=x),
    lambda x, s: x.sub_(x.double().cos()),
    lambda x, s: F.silu(x, inplace=True),
    lambda x, s: x.zero_(),
    lambda x, s: x.unsqueeze_(0).squeeze_(0),
)


@pytest.mark.parametrize("keeps", [False, True], ids=["guarded", "dry"])
@pytest.mark.parametrize("seed", range(25))
def test_edits_through_views(seed, keeps):
    rng = random.Random(seed)
    steps = [(rng.choice(rng.choice((VIEWS, EDITS))), rng.random()) for _ in range(14)]

    def body(m, x, s):
        values = [m.layer(x), torch.zeros(4, 8)]
        for step, choice in steps:
            value = values[int(choice * len(values))]
            if step in EDITS:
                step(value, s)
            elif (view := step(value)).numel():
                values.append(view)
        if keeps:
            m.kept = values[2:]
        return values[0], values[-1], sum(value.sum() for value in values)

    fast, twin = pair(Function(body, kept=None))
    for s in (0.5, 0.5, 0.5, 2.0, 3.0):
        x = torch.randn(4, 8)
        torch.testing.assert_close((fast(x, s), fast.kept), (twin(x, s), twin.kept), rtol=1e-4, atol=1e-4)
    stage = only(fast)
    assert (stage.engine_calls, stage.checks + stage.dry_calls) == (5, 5 if keeps else 4) and stage.checks <= 2


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(), (5,)])
def test_a_number_that_becomes_an_input_keeps_its_type_and_rounding(dtype, shape):
    def body(m, x, n):
        return x * (n / 7), x + n, x / (n + 0.1), n - x, torch.div(x, n, rounding_mode="floor"), torch.full_like(x, n)

    fast, twin = pair(Function(body), backend="torch")
    for n in range(1, 9):
        x = (10 * torch.randn(shape)).to(dtype)
        torch.testing.assert_close(fast(x, n), twin(x, n))
    assert only(fast).engine_calls == 8 and only(fast).checks <= 3


READS = {
    "branch": lambda x: 2 if x[0, 0] > 0 else 3,
    "list": lambda x: sum((x[0, :2] > 0).tolist()),
    "size": lambda x: len(x[x[:, 0] > 0]),
    "equal": lambda x: 1 + torch.equal(x[0, :1].sign(), x[1, :1].sign()),
    "spelled out": lambda x: torch.tensor([x[0, 0].sign()]),
    "legacy constructor": lambda x: torch.Tensor([x[0, 0].sign()]),
    "indices": lambda x: x[[(x[0, 0] > 0).long()], :].sum(),
    "slice": lambda x: x[: 1 + (x[0, 0] > 0).long()].sum(),
    "text": lambda x: len(f"{x[0, 0].sign()}"),
}


@pytest.mark.parametrize("read", READS)
def test_a_value_that_the_code_looks_at_is_looked_at_on_every_call(read):
    fast, twin = pair(Function(lambda m, x: m.layer(x) * READS[read](x)))
    for x in torch.randn(40, 2, 8):
        torch.testing.assert_close(fast(x), twin(x))
    assert only(fast).engine_calls == 40 and only(fast).checks <= 4 and only(fast).dry_calls < 10


def test_a_dry_run_that_strays_or_raises_leaves_real_values():
    def body(m, x, way):
        m.kept.append(m.layer(x))
        if way == "raise":
            raise KeyError(way)
        return m.kept[-1].cos() if way == "stray" else m.kept[-1].sin()

    fast, twin = pair(Function(body, kept=[]))
    for way in ("keep", "keep", "raise", "keep", "stray", "keep", "stray"):
        x = torch.randn(2, 8)
        if way == "raise":
            for model in (fast, twin):
                with pytest.raises(KeyError):
                    model(x, way)
        else:
            agree(fast, twin, lambda model, x=x, way=way: model(x, way))
    torch.testing.assert_close(fast.kept, twin.kept)
    assert (only(fast).checks, only(fast).dry_calls) == (2, 4)


def test_the_same_tensor_as_input_and_as_state():
    def body(m, x):
        change, m.last = x - m.last, x
        return m.layer(change)

    fast, twin = pair(Function(body, last=torch.zeros(2, 8)))
    still = torch.randn(2, 8)
    for x in (*[still] * 5, *torch.randn(3, 2, 8), still, still):
        torch.testing.assert_close(fast(x), twin(x))
    assert only(fast).engine_calls == 10


def test_composite_operations_under_autocast():
    def body(m, x):
        return (
            torch.tensordot(m.layer(x).float(), x, ([1], [1])),
            F.pad(m.layer(x)[None], (1, 1), "reflect"),
            torch.einsum("ik,jk->ij", x, x),
        )

    fast, twin = pair(Function(body))
    with torch.autocast("cpu"):
        for x in torch.randn(4, 2, 8):
            torch.testing.assert_close(fast(x), twin(x), rtol=5e-2, atol=5e-2)
    assert only(fast).engine_calls == 4


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_sizes_that_differ_between_recordings_become_one_graph(backend):
    def body(m, x):
        batch, channels, height, width = x.shape
        tokens = (
            m.layer(m.convolution(x).view(batch, channels, height * width).transpose(1, 2)) / (height * width) ** 0.5
        )
        tokens[:, 0] += torch.arange(width).sum()
        return F.interpolate(tokens.transpose(1, 2).reshape(x.shape), size=(2 * height, 2 * width))

    fast, twin = pair(Function(body, convolution=nn.Conv2d(8, 8, 3, padding=1)), backend=backend)
    for height, width in ((4, 6), (5, 9), (7, 7), (12, 3), (4, 6)):
        for x in torch.randn(2, 2, 8, height, width):
            agree(fast, twin, lambda model, x=x: model(x))
    assert (only(fast).builds, only(fast).checks) == (
        3,
        4,
    )  # The first size, then a part that reads only sizes, and the step


def test_a_cache_by_address_is_not_taken_for_one_by_size():
    def body(m, x):
        return m.layer(x) + m.cache.setdefault(id(x), x.cos())

    fast, twin = pair(Function(body, cache={}))
    inputs = list(torch.randn(3, 2, 8))
    for x in [inputs[0]] * 4 + inputs * 2:
        torch.testing.assert_close(fast(x), twin(x))
    assert only(fast).engine_calls == 10


def test_a_generator_made_inside_starts_afresh():
    fast, twin = pair(Function(lambda m, x: m.layer(x) + torch.rand(8, generator=torch.Generator())))
    for x in torch.randn(6, 2, 8):
        agree(fast, twin, lambda model, x=x: model(x))


def test_a_label_on_an_input_is_read():
    fast, twin = pair(Function(lambda m, x: m.layer(x) * x.gain))
    for gain in (2, 2, 2, 2, 3):
        x = torch.randn(2, 8)
        x.gain = gain
        agree(fast, twin, lambda model, x=x: model(x))


def test_a_branch_is_tested_before_what_it_protects():
    def body(m, x, row):
        return m.layer(x) * (x[row].sum().sign().item() if row < len(x) else 5)

    fast, twin = pair(Function(body))
    for row in (0, 0, 0, 0, 7):
        agree(fast, twin, lambda model, row=row: model(torch.ones(2, 8), torch.tensor([row])))


def test_a_changed_private_interface_leaves_the_original_running(monkeypatch):
    monkeypatch.setattr(torch_private, "below_autograd", torch_private._C.no_such_guard)
    monkeypatch.setattr("stepfold.runtime.router.recorder_fault", recorder_fault.__wrapped__)
    fast, twin = pair(nn.Linear(8, 8), strict=False)
    x = torch.randn(2, 8)
    with pytest.warns(stepfold.FallbackWarning, match="cannot record calls on torch"):
        assert torch.equal(fast(x), twin(x))


def test_writes_that_python_has_specialised_are_noticed():
    class Settings:
        gain = 1.0

    def turn(settings, gain):
        settings.gain = gain

    fast, twin = pair(Function(lambda m, x: m.layer(x) * m.settings.gain, settings=Settings()))
    for gain in (2.0, 3.0, 4.0):
        for model in (fast, twin) * 200:
            turn(model.settings, gain)
        for x in torch.randn(4, 2, 8):
            agree(fast, twin, lambda model, x=x: model(x))
    assert only(fast).dry_calls <= 5
