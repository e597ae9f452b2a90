"""A small flow for lossy plans, and a search that is brief and does not depend on how busy the machine is."""

from torch import nn

from stepfold.lossy import planning

STEPS, FLOOR = 12, 40


def keep_searches_brief(monkeypatch):
    monkeypatch.setattr(planning, "_SAMPLES", 8)
    monkeypatch.setattr(planning, "_MORE", 1)
    monkeypatch.setattr(planning, "_LEAST_SPEEDUP", 0)
    monkeypatch.setattr("stepfold.lossy.search._LEAST_SHARE", 0)


class Flow(nn.Module):
    """A residual stream whose velocity changes smoothly with time."""

    def __init__(self, width=32, layers=8):
        super().__init__()
        self.enter, self.prompt, self.leave = (nn.Linear(width, width) for _ in range(3))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers))

    def forward(self, x, t, prompt):
        hidden = self.enter(x) * (1 + t) + self.prompt(prompt)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.leave(hidden)
