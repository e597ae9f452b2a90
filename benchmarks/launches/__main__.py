"""Count a denoising step's kernel launches, bytes and host waits, with no GPU: `python -m benchmarks.launches`."""

import argparse
from collections.abc import Iterator

import torch

from benchmarks.launches import engine, inductor, steps
from benchmarks.launches.tally import Counting, Tally

PEERS = ("eager", "inductor", "stepfold")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launches", description=__doc__)
    parser.add_argument("models", nargs="*", choices=list(steps.STEPS), help="all of them by default")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--blocks", type=int, help="cut each stack of transformer blocks to this many")
    parser.add_argument("--kernels", action="store_true", help="add a row for each kernel")
    given = parser.parse_args(argv)
    print("| Model | Run by | Launches | GB moved | GB outside products | Host waits |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for name in given.models or steps.STEPS:
        for peer, tally in _count(name, given.blocks, given.peers):
            figures = f"{tally.launches.total():,} | {tally.nbytes.total() / 1e9:.1f} | {tally.between / 1e9:.1f}"
            print(f"| `{name}` | {peer} | {figures} | {tally.waits} |", flush=True)
            for kernel, size in tally.nbytes.most_common() if given.kernels else ():
                print(f"| | `{kernel}` | {tally.launches[kernel]:,} | {size / 1e9:.2f} | | |")


def _count(name: str, blocks: int | None, peers: list[str]) -> Iterator[tuple[str, Tally]]:
    step = steps.create(name, blocks, "meta")
    if "eager" in peers:
        with torch.inference_mode():
            step.model(**step.arguments)  # It may fill a cache of rotary tables.
            with Counting() as counting:
                step.model(**step.arguments)
        yield "eager", counting.tally
    if "inductor" in peers:
        yield "Inductor", inductor.count(name, blocks)
    if "stepfold" in peers:
        lowered = engine.lower(steps.create(name, blocks, "meta"))
        yield "stepfold, if libraries win", engine.count(*lowered, own=False)
        yield "stepfold, if Triton wins", engine.count(*lowered, own=True)


if __name__ == "__main__":
    main()
