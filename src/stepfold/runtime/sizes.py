"""Which routes can spare a stage work at its next size."""

from stepfold.runtime import roles
from stepfold.runtime.run import Route

# With fewer operations of arithmetic than this, the full check costs no more than working the shapes out does.
MIN_WORK_TO_SPARE = 2e10
# One engine serves sizes up to this many times larger or smaller than those that it was tuned for.
ELASTICITY = 4
# With less for each of a recording's steps, making a plan takes as long as running it many times.
_LIGHT_WORK = 3e7


def suits_spot_checks(route: Route) -> bool:
    """Only the CPU's kernels have them."""
    on_kernels = route.plan.device.type == "cpu" and all(item.backend == "torch" for item in route.engines)
    return on_kernels and route.finite and (sum(route.work) >= MIN_WORK_TO_SPARE or suits_one_engine(route))


def suits_one_engine(route: Route) -> bool:
    """Tell a long recording of small products, as a deep and narrow transformer makes."""
    steps = len(route.recording.steps)
    return steps >= roles.LONG and sum(route.work) < _LIGHT_WORK * steps and route.plan.suits_any_size
