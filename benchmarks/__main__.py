"""Race whole requests on stepfold and its peers."""

import argparse
import json
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from benchmarks import machine, results
from benchmarks.contenders import KINDS, Contender, default_names
from benchmarks.race import race, race_together
from benchmarks.settings import Settings, add_shared_options
from benchmarks.worker import ContenderError
from benchmarks.workloads import WORKLOADS, Workload


def main(argv: list[str] | None = None) -> int:
    """Return 1 if eager or stepfold failed. A peer's failure is only reported."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    settings = Settings(**{field.name: getattr(arguments, field.name) for field in fields(Settings)})
    workloads = [WORKLOADS[name](settings) for name in arguments.workloads]
    try:
        lineups = [_contenders(workload, arguments) for workload in workloads]
    except ValueError as error:
        parser.error(str(error))

    record: dict[str, Any] = {"machine": machine.describe(settings), "races": []}
    print(results.format_machine(record["machine"]), flush=True)
    races = (race(*pair, arguments.rounds) for pair in zip(workloads, lineups, strict=True))
    together = arguments.together and race_together(workloads, lineups, arguments.rounds, arguments.together)
    try:
        for workload, (entries, flops) in zip(workloads, together or races, strict=True):
            peak = record["machine"]["peak_gflops"]
            record["races"].append(results.summarise(workload, entries, flops, peak, arguments.floor))
            print(results.format_race(record["races"][-1]), flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(record, indent=2) + "\n")
    except ContenderError as error:
        print(error, file=sys.stderr)
        return 1
    rows = [row for result in record["races"] for row in result["contenders"]]
    return int(any(row["failure"] and row["kind"] in ("eager", "stepfold") for row in rows))


def _contenders(workload: Workload, arguments: argparse.Namespace) -> list[Contender]:
    names = ["eager", *(arguments.peers.split(",") if arguments.peers else default_names(workload))]
    if arguments.ablate:
        from stepfold.passes import OPTIONAL

        names += ["stepfold", *(f"stepfold:skip={name}" for name in OPTIONAL)]
    return [Contender.parse(name) for name in dict.fromkeys(names)]


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", help=", ".join(WORKLOADS))
    add("--size", type=_positive, help="pixels a side (default: 32 for ddpm, 512 for sd15, 1024 for sdxl, else 256)")
    add("--batch", type=_positive, default=1)
    add("--steps", type=_positive, help="default: a policy's own number, otherwise 20")
    add("--rounds", type=_positive, default=5)
    add(
        "--peers",
        help=f"who races beside eager: comma-separated KIND[:KEY=VALUE]..., of {', '.join(KINDS)}. "
        "Each takes sampler=unipc|dpm++ and steps=N",
    )
    add("--floor", type=float, default=30, metavar="DB", help="count the lossy samples with this PSNR (default: 30)")
    add("--together", type=_positive, metavar="SECONDS", help="set all contenders up at once, for at most this long")
    add("--ablate", action="store_true", help="also race stepfold without each of its optional passes")
    add("--latent", action="store_true", help="stop text-to-image requests before the VAE")
    add_shared_options(parser)
    parser.set_defaults(cold=False)
    add("--json", type=Path, metavar="FILE", help="also write every measurement here")
    return parser


if __name__ == "__main__":
    sys.exit(main())
