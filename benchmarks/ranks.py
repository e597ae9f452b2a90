"""One request on several ranks of one thread each, against one rank: `python -m benchmarks.ranks`."""

import argparse
import copy
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest.mock import patch

import diffusers
import psutil
import torch
from torch import distributed

import stepfold
from benchmarks.settings import Settings
from benchmarks.workloads import WORKLOADS

_APART = 1000  # added to a seed, since a repeated request would be free


def join(rank: int, ranks: int, folder: str, seconds: float = 600) -> None:
    """Make this process one of the gloo ranks that meet in a folder, and talk over loopback."""
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    meeting, limit = Path(folder, "meeting").as_uri(), timedelta(seconds=seconds)
    distributed.init_process_group("cpu:gloo", meeting, limit, ranks, rank)
    torch.set_num_threads(1)


@contextmanager
def cpu_as_accelerator() -> Iterator[None]:
    """`enable_parallelism` takes it for granted that there is one."""
    with (
        patch("torch.accelerator.device_count", lambda: 1),
        patch("torch._C._get_accelerator", lambda: torch.device("cpu")),
    ):
        yield


def _race(rank: int, arguments: argparse.Namespace, folder: str) -> None:
    join(rank, arguments.ranks, folder)
    settings = Settings(size=arguments.size, steps=arguments.steps, latent=True, smoke=arguments.smoke)
    workload = WORKLOADS[arguments.workload](settings)
    names = [f"{kind} on {count}" for count in (1, arguments.ranks) for kind in ("eager", "stepfold")]
    plain = workload.build()
    models: dict[str, Any] = {name: _sharing_weights(plain) for name in names}
    for name in names[2:]:
        with cpu_as_accelerator():
            config = diffusers.ContextParallelConfig(ulysses_degree=arguments.ranks)
            models[name].transformer.enable_parallelism(config=config)
    for name in names[1::2]:
        stepfold.accelerate(models[name], cache_dir=folder, strict=True, progress=False)
    # Every rank makes a whole request of its own, which shows how much the cores slow each other down.
    names.insert(2, "stepfold apart")
    models[names[2]] = models[names[1]]
    seconds: dict[str, list[float]] = {name: [] for name in names}
    outputs = {}
    for seed in range(1 + arguments.rounds):
        for name in names:
            distributed.barrier()
            if rank == 0 or name in names[2:]:
                start = time.perf_counter()
                outputs[name] = workload.request(models[name], seed + _APART * (name == names[2]))
                seconds[name].append(time.perf_counter() - start)
    if rank == 0:
        print(stepfold.report(models[names[-1]]), "\nranks          first s  median s  speed    error", sep="\n")
        usual = {name: statistics.median(seconds[name][1:]) for name in names}
        for name in names:
            error = (outputs[name] - outputs[names[0]]).norm() / outputs[names[0]].norm()
            speed = usual[names[1]] / usual[name]
            print(
                f"{name:14}{seconds[name][0]:8.2f}{usual[name]:10.2f}{speed:6.2f}x",
                f"{error:8.1e}" * (name != names[2]),
            )
    distributed.destroy_process_group()


def _sharing_weights(pipe: Any) -> Any:
    weights = {id(weight): weight for weight in pipe.transformer.parameters()}
    return copy.deepcopy(pipe, weights)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ranks", description=__doc__)
    parser.add_argument("workload", nargs="?", choices=("wan", "flux"), default="wan")
    for name, default in (("ranks", 2), ("size", None), ("steps", 4), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--smoke", action="store_true", help="tiny random models, to test the benchmark itself")
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_race, (arguments, folder), arguments.ranks)


if __name__ == "__main__":
    main()
