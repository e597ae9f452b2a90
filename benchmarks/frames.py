"""Frame rate and tail latency: many requests back to back, as a game loop makes them."""

import argparse

import numpy as np

from benchmarks import machine, results
from benchmarks.contenders import Contender
from benchmarks.race import FIRST_SEED
from benchmarks.settings import add_shared_options, shared_settings
from benchmarks.worker import Worker
from benchmarks.workloads import WORKLOADS


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frames", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("contenders", nargs="+", type=Contender.parse, help="as for --peers; each runs alone, in turn")
    parser.add_argument("--frames", type=int, default=1000)
    add_shared_options(parser)
    arguments = parser.parse_args(argv)
    if arguments.frames < 1:
        parser.error("--frames must be at least 1")
    settings = shared_settings(arguments)

    print(results.format_machine(machine.describe(settings)))
    print(
        "| Contender | Frames a second | Median ms | p90 ms | p99 ms | Worst ms | Set-up s |\n| --- |" + " ---: |" * 6
    )
    for contender in arguments.contenders:
        worker = Worker(WORKLOADS[arguments.workload](settings), contender)
        try:
            set_up = worker.call("set_up")
            times = np.array([worker.call("request", FIRST_SEED + i)[0] for i in range(arguments.frames)])
        finally:
            worker.close()
        figures = (1 / times.mean(), *np.percentile(1e3 * times, [50, 90, 99, 100]), set_up.seconds)
        print(f"| {contender.name} | " + " | ".join(f"{figure:,.2f}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
