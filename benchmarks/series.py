"""Time each of a series of changing requests, from a new process with nothing stored and no warm-up."""

import argparse
from dataclasses import dataclass, field, replace
from statistics import median
from time import sleep

import numpy as np

from benchmarks import machine, results
from benchmarks.contenders import Contender
from benchmarks.race import FIRST_SEED, PAUSE
from benchmarks.settings import add_shared_options, shared_settings
from benchmarks.worker import Worker
from benchmarks.workloads import WORKLOADS

Change = dict[str, int]


def _sizes(*pairs: tuple[int, int]) -> list[Change]:
    return [{"width": width, "height": height} for width, height in pairs]


_LENGTHS = [{"prompt_tokens": count} for count in (21, 34, 12, 47, 27, 70)]
_PICTURES = _sizes((192, 192), (192, 192), (192, 256), (224, 160))
# Each is a workload, its steps, and what changes before each request.
SERIES: dict[str, tuple[str, int, list[Change]]] = {
    "sizes": ("sd15", 4, _sizes((256, 256), (256, 256), (256, 320), (320, 256), (192, 256))),
    "odd-sizes": ("sd15", 4, _sizes((320, 192), (264, 200), (384, 384), (128, 128), (200, 328))),
    "loras": ("sd15", 20, [{"width": 256, "height": 256}, {"lora": 1}, {"lora": 2}]),
    "qwen": ("qwen", 20, _LENGTHS),
    "zimage": ("zimage", 20, _LENGTHS),
    "packed": ("flux-deep-q4_k", 20, _PICTURES),
    "streamed": ("flux-streamed", 20, _PICTURES),
    "ltx": ("ltx", 20, _sizes((256, 256), (256, 320), (320, 192), (192, 224), (384, 256), (288, 288))),
}


@dataclass
class _Runs:
    seconds: list[list[float]] = field(default_factory=list)  # by round, then by request
    peaks: list[int] = field(default_factory=list)
    error: float = 0.0


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.series", description=__doc__)
    parser.add_argument("series", nargs="+", choices=SERIES)
    parser.add_argument("--peers", default="inductor,stepfold", help="who races beside eager, as for the benchmarks")
    parser.add_argument("--rounds", type=int, default=3, help="each starts new processes")
    add_shared_options(parser)
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    contenders = list(map(Contender.parse, dict.fromkeys(["eager", *arguments.peers.split(",")])))
    for name in arguments.series:
        workload, steps, changes = SERIES[name]
        settings = replace(shared_settings(arguments), steps=steps, cold=True)
        if name == arguments.series[0]:
            print(results.format_machine(machine.describe(settings)))
        runs = {contender.name: _Runs() for contender in contenders}
        for _ in range(arguments.rounds):
            workers = {item.name: Worker(WORKLOADS[workload](settings), item) for item in contenders}
            try:
                _run_round(workers, changes, runs)
            finally:
                for worker in workers.values():
                    worker.close()
        print(f"### {name}\n\n{_table(changes, runs)}\n", flush=True)


def _run_round(workers: dict[str, Worker], changes: list[Change], runs: dict[str, _Runs]) -> None:
    """The contenders take turns at each request. Setting one up counts as part of its first."""
    set_up = {name: worker.call("set_up").seconds for name, worker in workers.items()}
    for name in workers:
        runs[name].seconds.append([])
    for index, change in enumerate(changes):
        outputs, names = {}, list(workers)
        first = (index + len(runs["eager"].peaks)) % len(names)
        for name in names[first:] + names[:first]:
            workers[name].call("change", change)
            sleep(PAUSE)
            seconds, outputs[name] = workers[name].call("request", FIRST_SEED + index)
            runs[name].seconds[-1].append(seconds + set_up.pop(name, 0))
        for name, output in outputs.items():
            error = np.linalg.norm(output - outputs["eager"]) / np.linalg.norm(outputs["eager"])
            runs[name].error = max(runs[name].error, float(error))
    for name, worker in workers.items():
        runs[name].peaks.append(worker.call("peak_bytes"))


def _table(changes: list[Change], runs: dict[str, _Runs]) -> str:
    """Give median seconds, and the median of each round's speed relative to eager's."""
    titles = [" x ".join(map(str, change.values())) if len(change) > 1 else _title(change) for change in changes]
    lines = [["Contender", *titles, "Total", "Speed", "Peak MiB", "Error"], ["---", *["---:"] * (len(changes) + 4)]]
    for name, item in runs.items():
        each, totals = np.median(item.seconds, axis=0), np.sum(item.seconds, axis=1)
        speed = median(np.sum(runs["eager"].seconds, axis=1) / totals)
        figures = [f"{seconds:.2f}" for seconds in (*each, median(totals))]
        lines.append([name, *figures, f"{speed:.2f}x", f"{median(item.peaks) / 2**20:,.0f}", f"{item.error:.0e}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _title(change: Change) -> str:
    return f"LoRA {change['lora']}" if "lora" in change else f"{change['prompt_tokens']} tokens"


if __name__ == "__main__":
    main()
