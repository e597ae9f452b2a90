"""Run the tests and races that need a GPU, most valuable first, and write each result to one file as it comes."""

import argparse
import contextlib
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

_RACE = "-m benchmarks --device cuda --full"
_COMPILED = "--peers inductor:mode=reduce-overhead,inductor:mode=max-autotune,stepfold"
_POLICIES = ("diffusion-policy", "smolvla", "pi05", "groot", "nitrogen")
_MODELS = {"sd15": "float16", "sdxl": "float16", "flux": "bfloat16", "wan": "bfloat16", "wanvae": "bfloat16"}
# Each piece's arguments to Python.
PIECES = {
    "tests": "-m pytest -m gpu -n 4 -q --tb=short --ignore tests/lossy",
    **{name: f"{_RACE} {name} --dtype bfloat16 --rounds 30" for name in _POLICIES},
    **{name: f"{_RACE} {name} --dtype {dtype} --rounds 3 {_COMPILED}" for name, dtype in _MODELS.items()},
    **{
        name: f"{_RACE} {name} --dtype bfloat16 --rounds 3 --steps 8 --latent --peers stepfold"
        for name in ("flux-q4_k", "flux-fp8", "flux-offloaded")
    },
    "lossy-tests": "-m pytest -m gpu -q --tb=short tests/lossy",
    "lossy": f"{_RACE} sd15 --dtype float16 --rounds 3 --peers stepfold,stepfold:min_psnr=30",
}
_ROOT = Path(__file__).parents[1]
# A race then has this long left for its rounds.
_ROUNDS_SECONDS = 120


def main(argv: list[str] | None = None) -> int:
    """Return 1 if any piece failed or ran out of time."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hardware", description=__doc__)
    parser.add_argument("pieces", nargs="*", choices=PIECES, metavar="PIECE", help=f"default: {', '.join(PIECES)}")
    parser.add_argument("--out", type=Path, default=Path("hardware.txt"), help="added to (default: %(default)s)")
    parser.add_argument("--seconds", type=int, default=570, help="the limit for each piece (default: %(default)s)")
    arguments = parser.parse_args(argv)
    outcomes = []
    for name in arguments.pieces or PIECES:
        try:
            outcomes.append(_run(name, arguments.out, arguments.seconds))
        except OSError as error:
            parser.error(f"{error}; give --out a file that can be written")
        print(f"{name}: {outcomes[-1]}", flush=True)
    return int(set(outcomes) != {"done"})


def _run(name: str, path: Path, seconds: int) -> str:
    words = shlex.split(PIECES[name])
    if PIECES[name].startswith(_RACE):  # A peer that is still compiling by then is left out, and the rest race.
        words += ["--together", str(max(seconds - _ROUNDS_SECONDS, seconds // 2, 1))]
    with path.open("a", encoding="utf-8") as file:
        print(f"\n## {name}: python {shlex.join(words)}\n", file=file, flush=True)
        process = psutil.Popen([sys.executable, "-u", *words], cwd=_ROOT, stdout=file, stderr=subprocess.STDOUT)
        try:
            outcome = f"failed with status {status}" if (status := process.wait(seconds)) else "done"
        except psutil.TimeoutExpired:
            outcome = f"stopped after {seconds} s"
            for item in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    item.kill()
            process.wait()
        print(f"\n{name}: {outcome}", file=file)
    return outcome


if __name__ == "__main__":
    sys.exit(main())
