"""Count the bytes that each step fetches under block offloading: `python -m benchmarks.traffic`."""

import argparse
from itertools import pairwise
from statistics import median
from typing import Any

import stepfold
from benchmarks.settings import Settings, add_shared_options
from benchmarks.workloads.streamed import StreamedFlux, StreamedQwen, Traffic


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    add_shared_options(parser)
    settings = Settings(**vars(parser.parse_args(argv)))
    print("| Model | Request | First step, MB | Median step, MB | Whole request, MB | Less than eager's |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for kind in (StreamedFlux, StreamedQwen):
        workload = kind(settings)
        pipe, eager = workload.build(), 0.0
        for seed, title in enumerate(["eager", "stepfold's first", "its second, at a new size", "its third"]):
            workload.change(pipe, height=workload.size + 32 * (seed > 1))  # The schedule follows the size.
            steps = _count(workload, stepfold.accelerate(pipe, progress=False) if seed else pipe, seed)
            eager = eager or sum(steps)
            figures = " | ".join(f"{value:,.0f}" for value in (steps[0], median(steps), sum(steps)))
            print(f"| `{kind.name}` | {title} | {figures} | {1 - sum(steps) / eager:.0%} |", flush=True)


def _count(workload: Any, pipe: Any, seed: int) -> list[float]:
    marks, step = [Traffic.nbytes], pipe.scheduler.step
    pipe.scheduler.step = lambda *args, **kwargs: marks.append(Traffic.nbytes) or step(*args, **kwargs)
    workload.request(pipe, seed)
    del pipe.scheduler.step
    return [(after - before) / 1e6 for before, after in pairwise(marks)]


if __name__ == "__main__":
    main()
