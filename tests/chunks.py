"""What the tests of sampling loops share."""

import torch
from helpers import error, stages
from small_policies import WIDTH, act


def chunk(policy, seed, tokens=3, batch=1, shift=0.0, call=act):
    """Return a chunk's actions, followed by the next numbers of the random stream."""
    torch.manual_seed(seed)
    device = next(policy.parameters()).device
    actions = call(policy, torch.randn(batch, tokens, WIDTH, device=device) / 4 + shift)
    return torch.cat([actions.flatten(), torch.randn(4, device=device)])


def compare(fast, reference, seeds, **settings):
    for seed in seeds:
        assert error(chunk(fast, seed, **settings), chunk(reference, seed, **settings)) < 1e-5, seed


def counts(policy):
    """Return the calls that engines and the original have answered, the dry runs and the checks."""
    rows = stages(policy).values()
    return torch.tensor([[row.engine_calls, row.eager_calls, row.dry_calls, row.checks] for row in rows]).sum(0)


def is_steady(fast, reference, seeds=(100, 101), calls=1, **settings):
    """Assert that chunks are right, and that each is so many calls of engines, with none of the model's Python."""
    before = counts(fast)
    compare(fast, reference, seeds, **settings)
    assert (counts(fast) - before).tolist() == [calls * len(seeds), 0, 0, 0], stages(fast)


def loop_name(policy):
    loop = policy.loop
    return loop if loop in policy._modules else ".".join(filter(None, [type(policy).__name__, loop]))
