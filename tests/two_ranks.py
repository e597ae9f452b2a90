"""What each of two gloo ranks does for `test_ranks`: `python two_ranks.py RANK FOLDER SCENE...`."""

import copy
import math
import sys
import time
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import diffusers
import pytest
import torch
from helpers import Function, error, only, stages
from torch import distributed
from torch.distributed import _functional_collectives as collectives

import stepfold
from benchmarks.ranks import cpu_as_accelerator, join
from stepfold.backends import aten
from stepfold.errors import UsageError
from stepfold.runtime import check

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
ROTARY = {"joint_attention_dim": 16, "axes_dims_rope": (4, 4, 8)}


def wan(width=32):
    return diffusers.WanTransformer3DModel(**HEADS, out_channels=4, text_dim=16, ffn_dim=width, num_layers=2)


def flux():
    return diffusers.FluxTransformer2DModel(
        **HEADS, **ROTARY, num_layers=1, num_single_layers=1, pooled_projection_dim=16
    )


def qwen():
    return diffusers.QwenImageTransformer2DModel(**HEADS, **ROTARY, out_channels=1, num_layers=2)


def step(model, seed, tokens=4):
    noise = torch.randn(1, 16, 4, generator=torch.Generator().manual_seed(seed))
    text = torch.randn(1, tokens, 16, generator=torch.Generator().manual_seed(tokens))
    given = {"timestep": torch.tensor([1 / (1 + seed)]), "encoder_hidden_states": text, "return_dict": False}
    if isinstance(model, diffusers.WanTransformer3DModel):
        return model(noise.view(1, 4, 1, 4, 4), **given)[0]
    if isinstance(model, diffusers.FluxTransformer2DModel):
        ids = {"img_ids": torch.arange(48.0).view(16, 3), "txt_ids": torch.zeros(tokens, 3)}
        return model(noise, pooled_projections=text[:, 0].clone(), **ids, **given)[0]
    mask = (torch.arange(tokens) < tokens - 1)[None].long()
    return model(noise, encoder_hidden_states_mask=mask, img_shapes=[[(1, 4, 4)]], **given)[0]


def spread(model, config=None, first=False, **options):
    """Return a model on both ranks and on engines, and an untouched copy on one."""
    reference = copy.deepcopy(model.eval())
    options = {"progress": False} | options
    with cpu_as_accelerator():
        if first:
            stepfold.accelerate(model, **options)
        model.enable_parallelism(config=config or diffusers.ContextParallelConfig(ulysses_degree=2))
    return stepfold.accelerate(model, **options), reference


def anything():
    return diffusers.ContextParallelConfig(ulysses_degree=2, ulysses_anything=True)


def compare(model, reference, seeds, tokens=4):
    """Return how many of these steps engines answered."""
    before = root(model).engine_calls if stages(model) else 0
    for seed in seeds:
        actual = step(model, seed, tokens)
        assert type(actual) is torch.Tensor and error(actual, step(reference, seed, tokens)) < 1e-5
    return root(model).engine_calls - before


def root(model):
    return stages(model)[type(model).__name__]


@contextmanager
def spoiling(spoil):
    """On the second rank, pass the results of each engine that is loaded meanwhile through a function."""
    load = aten.load

    def spoilt(job, artifact):
        engine = load(job, artifact)
        return lambda *inputs: [spoil(value) for value in engine(*inputs)]

    with patch.object(aten, "load", spoilt if distributed.get_rank() else load):
        yield


def steady_steps_skip_the_python_but_no_exchange():
    model, reference = spread(wan(), strict=True)
    compare(model, reference, range(5))
    dry = only(model).dry_calls
    assert compare(model, reference, [5, 6, 6, 6]) == 4
    assert (only(model).dry_calls, only(model).reused_calls) == (dry, 0)
    assert "conditioning" in only(model).parts


def one_rank_fails_its_check():
    with spoiling(lambda value: value * 1.5), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", stepfold.FallbackWarning)
        model, reference = spread(wan(8192))  # Its blocks are large enough to try engines of their own.
        answered = compare(model, reference, range(6))
    told = any(item.category is stepfold.FallbackWarning for item in seen)
    if distributed.get_rank():
        assert told and not answered and "differs from the original" in root(model).reason
    else:
        assert not told and answered >= 4


def an_engine_fails_in_the_middle_of_a_step():
    coming, failing = [], distributed.get_rank()  # what is done to each of the next results
    with spoiling(lambda value: coming.pop(0)(value) if coming else value):
        model, reference = spread(wan())
        compare(model, reference, range(5))
        raises, overflows = (lambda value: 1 / 0), (lambda value: value * math.nan)
        # A new timestep has its part run first. That comes last, since its spoilt result is kept.
        for seed, place, fault, reason in ((0, 8, raises, "Zero"), (1, 8, overflows, "NaN"), (9, 0, overflows, "NaN")):
            coming[:] = [*[torch.clone] * place, fault]
            assert compare(model, reference, [seed]) == 1 - failing
            assert not failing or (reason in only(model).reason and not coming)
            assert compare(model, reference, range(3)) >= 2


def uneven_shares_change_while_one_rank_keeps_its_own():
    model, reference = spread(flux(), anything(), first=True, strict=True)
    if distributed.get_rank():  # This rank has a dry run at every step.
        model.proj_out.register_forward_hook(lambda *_: time.time() and None)
    for tokens in (5, 6, 5):
        compare(model, reference, range(4), tokens)
        assert compare(model, reference, [4, 5], tokens) == 2
    assert bool(only(model).dry_reason) == bool(distributed.get_rank())


def warmup_makes_as_many_requests_on_each_rank():
    model, reference = spread(wan())

    def request(seed):
        if distributed.get_rank():  # It never settles.
            model.proj_out.bias = torch.nn.Parameter(model.proj_out.bias.clone())
        return [step(model, 2 * seed + i) for i in range(2)]

    assert stepfold.warmup(model, request).error < 1e-5
    assert compare(model, reference, range(4)) >= 2
    with pytest.raises(UsageError, match="leave out min_psnr"):
        stepfold.warmup(model, request, min_psnr=30)


def collectives_written_by_hand():
    world = distributed.group.WORLD

    def functional(self, x):
        total = collectives.all_reduce(self.layer(x), "sum", world).wait()
        return collectives.broadcast(self.layer(total), 1, world)

    def in_place(self, x):
        distributed.all_reduce(y := self.layer(x))
        return y

    def branching(self, x):
        return self.layer(x) * (2 if collectives.all_reduce(x.sum(), "sum", world) > 0 else 3)

    for body, reason in ((functional, None), (in_place, "cannot hold"), (branching, "other ranks")):
        reference = Function(body)
        model = stepfold.accelerate(copy.deepcopy(reference), progress=False)
        with warnings.catch_warnings(action="ignore", category=stepfold.FallbackWarning):
            for seed in range(6):
                x = torch.randn(3, 8, generator=torch.Generator().manual_seed(2 * seed + distributed.get_rank()))
                assert error(model(x), reference(x) + 0) < 1e-5
        assert reason in only(model).reason if reason else only(model).engine_calls >= 4


def masks_are_gathered():
    for config in (None, anything()):
        model, reference = spread(qwen(), config, strict=True)
        compare(model, reference, range(4))
        assert compare(model, reference, [4, 5]) == 2


def another_backend_runs_the_stretches():
    model, reference = spread(flux(), backend="onnxruntime", strict=True)
    compare(model, reference, range(5))
    assert compare(model, reference, [5, 6]) == 2 and only(model).backend == "onnxruntime"


def weights_are_streamed():
    model, reference = spread(flux(), strict=True)
    cpu = torch.device("cpu")
    model.enable_group_offload(cpu, cpu, offload_type="block_level", num_blocks_per_group=1)
    compare(model, reference, range(5))
    assert compare(model, reference, [5, 6]) == 2


def weights_are_sharded():
    with patch("diffusers.hooks.tensor_parallel._SUPPORTED_TP_DEVICES", ("cpu",)):
        model, reference = spread(flux(), diffusers.TensorParallelConfig(tp_degree=2), strict=True)
    compare(model, reference, range(5))
    assert compare(model, reference, [5, 6]) == 2


if __name__ == "__main__":
    rank, folder, *scenes = sys.argv[1:]
    join(int(rank), 2, folder, seconds=120)
    check.EAGER_MARGIN = (1, math.inf)
    for name in scenes:
        torch.manual_seed(0)
        with torch.no_grad():
            globals()[name]()
        print(name)
    distributed.destroy_process_group()
