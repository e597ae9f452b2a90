"""A loaded file takes a shorter path once a call repeats its shapes. Nothing that a caller sees may change."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from test_files import refused, written
from torch.testing import assert_close

import stepfold

SIZED = "g (float[n, 3] a, float[n, 3] b) => (float[n, 3] c, float[n, 3] d) { c = Sub(a, b) d = Identity(a) }"


def primed(tmp_path, text, *args, **kwargs):
    """Return the module, and a list that grows whenever a call takes the full path."""
    module, full = stepfold.load(written(tmp_path, text)), []
    for _ in range(2):
        module(*args, **kwargs)
    run = module._run
    module._run = lambda *given: full.append(1) or run(*given)
    return module, full


@pytest.mark.parametrize("rows", [2, 30_000])
def test_every_thread_owns_results_of_its_own_inputs(tmp_path, rows):
    pairs = torch.randn(20, 2, rows, 3)
    module, full = primed(tmp_path, SIZED, pairs[0, 0], b=pairs[0, 1])
    with torch.no_grad():
        results = [module(a, b=b) for a, b in pairs]
    assert not full
    with ThreadPoolExecutor(4) as pool:
        results += pool.map(lambda pair: module(pair[0], b=pair[1]), pairs)
    expected = [(a - b, a.clone()) for a, b in pairs] * 2
    pairs.zero_()
    assert_close(results, expected)


def test_a_call_that_differs_in_any_way_is_still_right(tmp_path):
    a, b = torch.randn(2, 3, 3)
    for other in (a.T, a.double(), a[:1], torch._neg_view(a), a.tolist()):
        module, _ = primed(tmp_path, SIZED, a=a, b=b)
        assert_close(module(a=other, b=b)[0], torch.as_tensor(other).float() - b)
    assert_close(module(b=b, a=a)[0], a - b)
    with refused("`b` is missing"):
        module(a=a)
    with torch.enable_grad(), refused("no gradients"):
        module(a=a.clone().requires_grad_(), b=b)
    module, _ = primed(tmp_path, SIZED, a, b)
    module.register_forward_hook(lambda _, args, result: result[1])
    assert_close(module(a, b), a)


def test_results_are_inference_tensors_only_in_that_mode(tmp_path):
    a, b = torch.randn(2, 2, 3)
    with torch.inference_mode():
        module, full = primed(tmp_path, SIZED, a, b)
        assert module(a, b)[0].is_inference()
    assert not any(module(a, b)[0].is_inference() for _ in range(4))
    assert len(full) == 2


@pytest.mark.parametrize("declared", ["n, m", "rows, columns"])
def test_a_shape_may_depend_on_values_whatever_the_file_declares(tmp_path, declared):
    text = f"g (float[n, m] x, int64[2] shape) => (float[{declared}] y) {{ y = Expand(x, shape) }}"
    x = torch.ones(1, 1)
    module, full = primed(tmp_path, text, x, torch.tensor([2, 3]))
    for shape in ((2, 3), (3, 2), (4, 5), (0, 1)):
        assert_close(module(x, torch.tensor(shape)), torch.ones(shape))
    assert len(full) <= 1
    with refused("failed on these inputs"):
        module(x, torch.tensor([-2, 3]))
