"""diffusers' multistep solvers: what a user would try before any cache, to take fewer steps."""

from typing import Any

import diffusers

SOLVERS = {"unipc": "UniPCMultistepScheduler", "dpm++": "DPMSolverMultistepScheduler"}
FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}


def create_solver(name: str, replaced: Any = None, **settings: Any) -> Any:
    """Return a solver with the noise schedule of the scheduler that it replaces, or else of a plain flow."""
    kind = getattr(diffusers, SOLVERS[name])
    if replaced is None:
        return kind(**FLOW | settings)
    if isinstance(replaced, diffusers.FlowMatchEulerDiscreteScheduler):
        settings = FLOW | {"flow_shift": replaced.config.shift} | settings
    else:  # `from_config` would drop a spacing that was only the old scheduler's default.
        settings = {"timestep_spacing": replaced.config.timestep_spacing} | settings
    return kind.from_config(replaced.config, **settings)
