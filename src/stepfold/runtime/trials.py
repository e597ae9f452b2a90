"""How `auto` chooses a backend for each part: by timing, and only where a trial can win back what it costs."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

from stepfold import backends
from stepfold.backends.cpu.replay import PLAIN_CALLS
from stepfold.base import machine
from stepfold.base.accuracy import check
from stepfold.base.tensors import text_digest
from stepfold.base.timing import peak_flops, race
from stepfold.base.torch_private import without_autocast
from stepfold.engines.load import Loaded
from stepfold.engines.plan import Plan
from stepfold.errors import UnavailableError, summarise
from stepfold.graph import specialise
from stepfold.graph.bodies import bodies
from stepfold.graph.cost import flops
from stepfold.passes.split import Part
from stepfold.runtime.run import Choice, Route, Run

# Runtimes reach about this share of the processor's peak on whole models, doing all of the arithmetic.
_ATTAINABLE = 0.85
# The torch backend's kernels can do this many times less arithmetic.
_OWN_KERNELS = 3
# No trial is expected to save more than this share of a part's time.
_HOPED_GAIN = 0.4
# A challenger must win by more than timing noise.
_MARGIN = 0.92
# A part that takes less than this many seconds meets its rival only as it would any other backend.
_WORTH_A_RIVAL = 2e-3
# A request on a GPU takes seconds. Outside `warmup`, none waits for a trial that is priced at more seconds than this,
# or before the part has run more often than a first request could run it: a thousand steps, with guidance.
_LONGEST_STALL, _LONGEST_REQUEST = 60.0, 2000


def worthwhile(route: Route, horizon: float) -> Iterator[tuple[int, str]]:
    """Yield each part's place and backend for trials that would pay if it ran `horizon` times as long again.

    Only `warmup` looks further ahead than 1.
    """
    plan = route.plan
    if plan.options.backend != "auto":
        return
    # A loop on a GPU is one CUDA graph, which only these can be part of.
    rival, names = (None, ("torch", "inductor")) if plan.is_remote else (plan.options.rival, backends.NAMES)
    for place, (part, choice) in enumerate(zip(plan.parts, route.choices, strict=True)):
        if part.needs_torch:
            continue
        unraced = rival != choice.backend and rival not in choice.trials
        if rival and unraced and not part.dynamic and _WORTH_A_RIVAL < choice.fastest < math.inf:
            yield place, rival
        if choice.runs < 2 or choice.fastest == math.inf:
            continue
        runs = horizon * choice.runs
        hope = runs * _HOPED_GAIN * choice.fastest
        if hope < min(backends.BUILD_SECONDS.values())[0]:  # Nearly every call stops here.
            continue
        if horizon <= 1 and on_gpu(plan):
            hope = min(hope, _LONGEST_STALL) if choice.runs > _LONGEST_REQUEST else 0.0
        size = sum(len(item.graph.nodes) for item in (part, *(plan.bodies.values() if part is plan.step else ())))
        for name in names:
            if name == choice.backend or name in choice.trials:
                continue
            start, each = backends.BUILD_SECONDS[name]
            cost = start + each * size + 5 * choice.fastest
            if hope < cost:
                continue
            if runs * (choice.fastest - _floor(part, choice, route) / (_OWN_KERNELS if name == "torch" else 1)) >= cost:
                yield place, name


def on_gpu(plan: Plan) -> bool:
    return plan.device.type != "cpu"


def _floor(part: Part, choice: Choice, route: Route) -> float:
    """Return the least time that a runtime could take over a part."""
    if on_gpu(route.plan):
        return 0.0
    if choice.flops is None:
        choice.flops = sum(map(flops, specialise(part.graph, route.sizes).nodes))
        choice.flops += sum(calls * sum(map(flops, body.graph.nodes)) for body, calls in bodies(part.graph).items())
    return choice.flops / (_ATTAINABLE * peak_flops(torch.get_num_threads()))


def hold(run: Run, place: int, name: str, load: Callable[[], Loaded]) -> None:
    """Race a backend against the part's current one on this call's inputs, and remember the outcome."""
    plan, choice, inputs = run.route.plan, run.route.choices[place], run.inputs(place)
    part, current = plan.parts[place], partial(run.engines[place], *inputs)
    try:
        shares_weights = on_gpu(plan) and not backends.get(name).COPIES_WEIGHTS
        if not shares_weights and machine.available(plan.device) < 3 * part.weight_bytes:
            raise UnavailableError("there is not enough memory to hold two engines")
        with torch.no_grad(), without_autocast():
            challenger = partial(load().engine, *inputs)
            check(challenger(), current(), plan.limit)
            # The calls that record and check a replay are slow, and a whole loop's race would have no others.
            for _ in range(PLAIN_CALLS + 1 if plan.is_loop else 0):
                (current if choice.backend == "torch" else challenger)()
            held, challenged = race([current, challenger], inputs)
    except Exception as error:  # A runtime can fail in any way, and the current engine is still there.
        choice.trials[name] = summarise(error)
    else:
        choice.trials |= {choice.backend: f"{held * 1e3:.2f} ms", name: f"{challenged * 1e3:.2f} ms"}
        if challenged < _MARGIN * held:
            choice.backend, choice.fastest = name, challenged
    # A runtime that is missing now may be installed for the next process.
    lasting = {key: text for key, text in choice.trials.items() if not _obstacle(key, plan)}
    plan.options.store.put_json(_key(plan, part), [choice.backend, lasting])


def recall(plan: Plan, part: Part) -> Choice:
    """Return the backend that was asked for, or that won a trial in any process and can still run."""
    options = plan.options
    if part.needs_torch and options.backend != "torch":
        return Choice("torch", dict.fromkeys({options.backend} - {"auto"}, part.needs_torch))
    if options.backend != "auto":
        return Choice(options.backend)
    choice = Choice(*options.store.get_json(_key(plan, part)) or [options.first_choice])
    reason = _obstacle(choice.backend, plan)
    return Choice("torch", {choice.backend: reason}) if reason else choice


def _obstacle(name: str, plan: Plan) -> str | None:
    return backends.obstacle(name, plan.device, plan.options.runtime)


def _key(plan: Plan, part: Part) -> str:
    return text_digest(
        "choice", part.key, machine.describe(plan.device), plan.options.memory, sorted(plan.options.skip)
    )
