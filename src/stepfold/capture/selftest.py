"""Recording leans on private interfaces of torch. If a release has changed one, every stage runs its original code."""

from functools import cache

import torch
from torch import Tensor

from stepfold.base import torch_private
from stepfold.base.calls import Call
from stepfold.capture.recorder import Recorder
from stepfold.capture.recording import Recording
from stepfold.errors import summarise
from stepfold.graph import aten


def _sample(x: Tensor) -> Tensor:
    y = torch.nn.functional.linear(x, x).square()
    y[0].add_(torch.tensor([x[0, 0], x.tolist()[1][1]], device="cpu"))
    return y


@cache
def recorder_fault() -> str:
    """Say what is wrong with recording here, if anything is."""
    try:
        with torch.no_grad(), torch_private.without_autocast():
            x, recordings = torch.eye(2, dtype=torch.float32, device="cpu"), list[Recording]()
            for _ in range(2):  # for real, then dry
                recorder = Recorder(Call((x,), {}), recordings)
                y = recorder.run(_sample)
                recordings = [recording] if (recording := recorder.finish([y])) else []
                followed = bool(recorder.following)
                recorder.catch_up()
            ops = {step.op for step in recordings[0].steps}
            assert {aten.linear.default, aten.pow.Tensor_Scalar} <= ops and len(recorder.learnt) >= 2, (
                "steps are missing"
            )
            assert followed and not recorder.profile.opaque and torch.equal(y, _sample(x)), "a dry run went wrong"
    except Exception as error:  # A changed interface can raise anything.
        return f"stepfold cannot record calls on torch {torch.__version__} ({summarise(error)}); upgrade stepfold"
    return ""
