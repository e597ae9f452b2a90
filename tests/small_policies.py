"""Tiny policies that write their sampling loops in many ways. Each has `act(observation)`, which gives a chunk."""

from collections import deque
from functools import partial

import torch
from diffusers import DPMSolverMultistepScheduler, UniPCMultistepScheduler
from torch import nn
from torch.nn import functional as F

WIDTH, HORIZON = 8, 4


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Linear(1, WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, t, context):
        hidden = x + self.time(torch.as_tensor(t, dtype=x.dtype, device=x.device).reshape(1, 1, 1))
        return self.out(
            hidden + F.scaled_dot_product_attention(self.query(hidden), self.key(context), self.value(context))
        )


class Euler(nn.Module):
    """The observation is (batch, tokens, WIDTH)."""

    loop = "act"  # the method that should become the stage

    def __init__(self):
        super().__init__()
        self.encoder, self.network, self.steps = nn.Linear(WIDTH, WIDTH), Network(), 4

    def noise(self, observation, generator=None):
        return torch.randn(len(observation), HORIZON, WIDTH, generator=generator, device=observation.device)

    def act(self, observation, noise=None, generator=None):
        x = self.noise(observation, generator) if noise is None else noise
        return self.integrate(x, self.encoder(observation))

    def integrate(self, x, context):
        for i in range(self.steps):
            x = self.step(x, i / self.steps, context)
        return x

    def step(self, x, t, context):
        return x + self.network(x, t, context) / self.steps


class WhileOnTime(Euler):
    def integrate(self, x, context):
        time, dt = torch.tensor(1.0, device=x.device), torch.tensor(-1 / self.steps, device=x.device)
        while time >= -dt / 2:
            x += dt * self.network(x, time, context)
            time += dt
        return x


class GuidedHeun(Euler):
    """Its step alone calls the network four times."""

    def velocity(self, x, t, context):
        plain = self.network(x, t, torch.zeros_like(context))
        return plain + 2.5 * (self.network(x, t, context) - plain)

    def step(self, x, t, context):
        first = self.velocity(x, t, context)
        return x + (first + self.velocity(x + first / self.steps, t + 1 / self.steps, context)) / (2 * self.steps)


class Multistep(Euler):
    """Keeps its history in a scheduler, and draws noise between steps."""

    class Scheduler:
        def start(self, steps):
            self.times, self.index, self.last = torch.linspace(1, 0.1, steps), 0, None

        def step(self, velocity, x):
            slope = velocity if self.last is None else 1.5 * velocity - 0.5 * self.last
            self.index, self.last = self.index + 1, velocity
            return x - slope / len(self.times) + 0.1 * self.times[self.index - 1].item() * torch.randn_like(x)

    def __init__(self):
        super().__init__()
        self.scheduler = self.Scheduler()

    def integrate(self, x, context):
        self.scheduler.start(self.steps)
        for t in self.scheduler.times:
            x = self.scheduler.step(self.network(x, t, context), x)
        return x


class Solver(Euler):
    """Its scheduler passes its tables through NumPy."""

    def __init__(self):
        super().__init__()
        self.scheduler = DPMSolverMultistepScheduler()

    def integrate(self, x, context):
        self.scheduler.set_timesteps(self.steps, x.device)
        for t in self.scheduler.timesteps:
            x = self.scheduler.step(self.network(x, t / 1000, context), t, x).prev_sample
        return x / 100


class CorrectingSolver(Solver):
    """Its scheduler shifts a list of timesteps where it lies, and never makes that anew."""

    loop = "integrate"

    def __init__(self):
        super().__init__()
        self.scheduler = UniPCMultistepScheduler()


class Sampling(Euler):
    """Draws round its sample, and makes sure that it has moved."""

    def step(self, x, t, context):
        mean = torch.normal(super().step(x, t, context), 0.1)
        moved = torch.distributions.Normal(mean, x[:, :1].sigmoid()).sample() + torch.normal(0.5, x.sigmoid())
        assert not torch.allclose(moved, x)
        return moved


class Cached(Euler):
    """Each step appends to a cache of the context, and crops it again. A hook takes the context."""

    def act(self, observation):
        cache = []
        handle = self.encoder.register_forward_hook(lambda _, __, output: cache.append(output))
        try:
            self.encoder(observation)
        finally:
            handle.remove()
        x = self.noise(observation)
        for i in range(self.steps):
            cache.append(x)
            x = self.step(x, i / self.steps, torch.cat(cache, 1))
            del cache[1:]
        return x


class Closure(Euler):
    """All its layers are called inside a method that is given a new function each time."""

    def act(self, observation):
        return self.solve(lambda x, t: self.network(x, t, self.encoder(observation)), self.noise(observation))

    def solve(self, velocity, x):
        for i in range(self.steps):
            x = x + velocity(x, i / self.steps) / self.steps
        return x


def _solve(velocity, x, steps):
    for i in range(steps):
        x = x + velocity(x, i / steps) / steps
    return x


class PlainFunction(Euler):
    def integrate(self, x, context):
        return _solve(partial(self.network, context=context), x, self.steps)


class InForward(Euler):
    loop = ""

    def forward(self, observation):
        x, context = self.noise(observation), self.encoder(observation)
        for i in range(self.steps):
            x = x + self.network(x, i / self.steps, context) / self.steps
        return x


def act(policy, observation):
    return policy(observation) if isinstance(policy, InForward) else policy.act(observation)


class Queued(Euler):
    """Counts its calls, and has queues of observations and actions in the method that encodes them."""

    loop = "integrate"

    def __init__(self):
        super().__init__()
        self.t, self.history, self.actions = 0, deque(maxlen=2), deque()

    def select_action(self, observation):
        self.t += 1
        self.history.append(observation)
        if not self.actions:
            context = self.encoder(observation + self.history[0].mean())
            self.actions.extend(self.integrate(self.noise(observation), context).unbind(1))
        return self.actions.popleft()

    def act(self, observation):
        return torch.stack([self.select_action(observation + i) for i in range(HORIZON)], 1)


class QueuedHead(Queued):
    """The same, round a submodule's `forward`."""

    loop = "network"

    def __init__(self):
        super().__init__()
        self.network = InForward()

    def integrate(self, _, context):
        return self.network(context)


class ReadsHistory(Euler):
    """The loop's own method reads what its caller has queued."""

    loop = "plan"

    def __init__(self):
        super().__init__()
        self.history = deque(maxlen=2)

    def act(self, observation):
        self.history.extend([observation.clone(), observation / 2])
        return self.plan()

    def plan(self):
        return self.integrate(self.noise(self.history[0]), self.encoder(torch.cat(list(self.history), 1)))


class KeepsHistory(Euler):
    """Queues the observation in the very method that has the loop."""

    def __init__(self):
        super().__init__()
        self.history = deque(maxlen=2)

    def act(self, observation):
        self.history.append(observation)
        x, context = self.noise(observation), self.encoder(observation + self.history[0].mean())
        for i in range(self.steps):
            x = x + self.network(x, i / self.steps, context) / self.steps
        return x


class WarmStart(Euler):
    """Starts from its last chunk."""

    def __init__(self):
        super().__init__()
        self.last = torch.zeros(1, HORIZON, WIDTH)

    def act(self, observation):
        self.last = self.integrate(self.last / 2 + self.noise(observation), self.encoder(observation))
        return self.last.clone()


class ThroughNumpy(Euler):
    loop = "integrate"

    def act(self, observation):
        return torch.from_numpy(self.predict(observation.numpy()))

    def predict(self, array):
        observation = torch.from_numpy(array)
        return self.integrate(self.noise(observation), self.encoder(observation)).numpy()


class RealTime(Euler):
    """Guides each step towards the end of the last chunk, by a gradient that passes `through` the network or not."""

    through = False

    @torch.no_grad()
    def act(self, observation, delay=1):
        x, context, target = self.noise(observation), self.encoder(observation), observation[:, :1]
        weights = (torch.arange(HORIZON, device=x.device) < delay)[:, None]
        for i in range(self.steps):
            t, x = i / self.steps, x.clone().detach()
            with torch.enable_grad():
                velocity = self.network(x.requires_grad_(self.through), t, context)
                end = x.requires_grad_() + (1 - t) * velocity
                (correction,) = torch.autograd.grad(end, x, ((target - end) * weights).detach())
            x = x + (velocity + correction) / self.steps
        return x


class Backpropagating(RealTime):
    through = True


class Branching(Euler):
    """Which way it goes is the sign of the observation's mean."""

    def act(self, observation):
        x, context = self.noise(observation), self.encoder(observation)
        if self.is_bright(observation):
            x = x + torch.rand_like(x)
        return self.integrate(x, context)

    def is_bright(self, observation):
        return observation.mean() > 0


class ComparesItem(Branching):
    threshold = 0.0

    def is_bright(self, observation):
        return observation.mean().item() > self.threshold


class ComparesFloat(Branching):
    def is_bright(self, observation):
        level = float(observation.sum() / observation.numel())
        if level < -100:
            raise ValueError("too dark")
        return level > 0


class UntilStill(Euler):
    """The number of steps depends on the sample."""

    def integrate(self, x, context):
        x = x + 20 * context.mean().exp()
        while x.abs().max() > 2:
            x = x / 2 + self.network(x, 0.5, context).tanh() / 4
        return x


class Normalising(Euler):
    """Computes with a number that it has taken from its sample."""

    def step(self, x, t, context):
        x = super().step(x, t, context)
        return x / max(1.0, x.abs().max().item())


STEADY = (
    *(Euler, WhileOnTime, GuidedHeun, Multistep, Cached, Closure, PlainFunction, InForward, Queued, QueuedHead),
    *(
        Solver,
        CorrectingSolver,
        Sampling,
        ReadsHistory,
        KeepsHistory,
        WarmStart,
        ThroughNumpy,
        RealTime,
        Backpropagating,
    ),
)
BRANCHING = Branching, ComparesItem, ComparesFloat
