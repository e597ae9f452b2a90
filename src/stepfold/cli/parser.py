"""The commands and their options."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from stepfold import __version__
from stepfold.errors import UsageError

MOST_PICTURES = 1_000_000
_BACKENDS = "auto, torch, onnxruntime, openvino, inductor or tensorrt"

Add = Callable[..., object]  # an `add_argument`
type Commands = argparse._SubParsersAction[_Parser]


class _Once(argparse.Action):
    """Store an option's value. argparse itself would let a second one replace it."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        if vars(namespace).setdefault("given", {}).setdefault(self.dest, value) != value:
            parser.error(f"{option} is given twice, and takes one value; leave one out")
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _Once)
        self.register("type", None, _name)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="stepfold", description="Run diffusion models faster, with the same result.")
    parser.add_argument("--version", action="version", version=f"stepfold {__version__}")
    parser.register("type", None, str)  # The command's words all pass through here first, and a prompt may be empty.
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add_command in (_generate, _bench, _export, _doctor, _cache):
        add_command(commands)
    return parser


def _generate(commands: Commands) -> None:
    parser = _model_command(commands, "generate", "make pictures, videos or sounds with a diffusers model")
    add: Add = parser.add_argument_group("results").add_argument
    add("--seed", type=_whole(0, 2**62), default=0, help="of the first result; each next one adds 1 (default: 0)")
    add("--count", type=_whole(1, MOST_PICTURES), default=1, help="how many for each prompt (default: 1)")
    add("--out", type=_path, default=Path("."), metavar="DIR", help="where the files go (default: here)")
    add("--compare", type=_path, metavar="FILE", help="also draw the first few beside the original model's")

    add = parser.add_argument_group("speed").add_argument
    add("--backend", default="auto", help=f"{_BACKENDS} (default: auto)")
    _speed_options(add)

    add = parser.add_argument_group("cluster").add_argument
    add("--ray", action="store_true", help="spread the work over a Ray cluster, or over this machine")
    add("--ray-address", metavar="ADDRESS", help="HOST:PORT, ray://HOST:PORT or local (default: RAY_ADDRESS)")
    add("--workers", type=_whole(1, 10_000), metavar="N", help="default: one for each GPU, or for each node on CPUs")


def _bench(commands: Commands) -> None:
    parser = _model_command(commands, "bench", "time a diffusers model on every backend that runs here")
    add = parser.add_argument_group("measurement").add_argument
    add("--backend", action="append", help=f"time only this one, of {_BACKENDS}; may be repeated")
    add("--runs", type=_whole(1, 1000), default=3, metavar="N", help="timed requests for each backend (default: 3)")
    add("--out", type=_path, default=Path("."), metavar="DIR", help="where bench.json and bench.png go (default: here)")
    _speed_options(add)


def _export(commands: Commands) -> None:
    summary = "write each stage of a diffusers model as an ONNX file or a TensorRT plan"
    add = _model_command(commands, "export", summary).add_argument_group("files").add_argument
    add("--out", type=_path, required=True, metavar="DIR", help="where the files go")
    add("--format", default="onnx", choices=("onnx", "tensorrt"))
    add("--dynamic", action="store_true", help="leave sizes free wherever the model allows")


def _doctor(commands: Commands) -> None:
    add = _command(commands, "doctor", "say which backends work here, and what the others need").add_argument
    add("--quick", action="store_true", help="only look for each backend, without running a small model on it")
    _cache_dir(add)


def _cache(commands: Commands) -> None:
    add = _command(commands, "cache", "list or prune the stored graphs and engines").add_argument
    add("action", nargs="?", default="list", choices=("list", "prune"), help="default: list")
    add("--older-than", type=_number(0), metavar="DAYS", help="prune what has been unused this long (default: 30)")
    add("--max-gb", type=_number(0), metavar="GB", help="prune the least recently used entries down to this size")
    add("--all", action="store_true", help="prune everything")
    _cache_dir(add)


def _command(commands: Commands, name: str, summary: str, usage: str | None = None) -> _Parser:
    return commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".", usage=usage)


def _model_command(commands: Commands, name: str, summary: str) -> _Parser:
    """Add a command that loads a model and performs requests."""
    parser = _command(commands, name, summary, "%(prog)s MODEL [options]")
    add: Add = parser.add_argument_group("model").add_argument
    add("model", metavar="MODEL", help="a Hugging Face id, a diffusers folder, or a .safetensors or .gguf file")
    add("--base", metavar="MODEL", help="for a checkpoint file: the id or folder with its configs and other parts")
    add("--lora", action="append", default=[], metavar="FILE[:STRENGTH]", help="a file or an id; may be repeated")
    add("--vae", metavar="FILE", help="a file to take the place of the model's VAE")
    add("--text-encoder", action="append", default=[], metavar="FILE", help="likewise; may be repeated")
    add("--low-noise", metavar="FILE", help="likewise, for the second denoiser of a model such as Wan 2.2")
    add("--low-noise-lora", action="append", default=[], metavar="FILE[:STRENGTH]", help="--lora, for that denoiser")
    add("--controlnet", metavar="MODEL", help="an id, a folder or a checkpoint file")
    add("--skip-unused", action="store_true", help="go on when a file has keys that the model cannot use")
    add("--device", default="cpu", help="such as cpu or cuda:1 (default: cpu)")
    add("--dtype", default="float32", choices=("float32", "float16", "bfloat16"))
    add("--tile-vae", action="store_true", help="encode and decode in blended tiles, which takes less memory")
    _cache_dir(add)

    group = parser.add_argument_group("request", "A setting that is left out keeps the model's own default.")
    add = group.add_mutually_exclusive_group().add_argument
    add("--prompt", type=str, help="for models that take text")
    add("--prompts", "--prompt-file", type=_path, metavar="FILE", help="a text file with a prompt on each line")
    add = group.add_argument
    add("--negative-prompt", type=str, metavar="PROMPT", help="what to steer away from")
    add("--steps", type=_whole(1, 10_000), help="denoising steps")
    add("--guidance", type=_number(0), metavar="SCALE", help="how strongly to follow the prompt")
    add("--true-cfg", type=_number(1), metavar="SCALE", help="for Flux and the like: the weight of --negative-prompt")
    add("--width", type=_whole(1, 16_384), help="in pixels")
    add("--height", type=_whole(1, 16_384), help="in pixels")
    add("--frames", type=_whole(1, 100_000), metavar="N", help="the length of a video")
    add("--fps", type=_number(0.1, 1000), help="a video's frames a second")
    add("--seconds", type=_number(0.001, 100_000), metavar="S", help="the length of a sound")
    add(
        "--image", type=_path, action="append", metavar="FILE", help="a picture to start from; repeat it for references"
    )
    add("--last-image", type=_path, metavar="FILE", help="a picture for a video to end on")
    add("--strength", type=_number(0, 1), help="how much of --image to redraw, from 0 to 1")
    add("--mask", type=_path, metavar="FILE", help="white, strokes or an erased hole where --image is to be redrawn")
    add("--redraw", choices=("light", "dark", "opaque", "transparent"), help="which part of --mask, if that is unclear")
    add("--control-image", type=_path, metavar="FILE", help="edges, depth or a pose, for the ControlNet")
    add("--control-scale", type=_number(0), metavar="SCALE", help="how strongly to follow --control-image")
    add("--control-near", choices=("high", "low"), help="which levels of a depth map are near: low for distances")
    add("--control-background", choices=("black", "white"), help="what goes behind a transparent --control-image")
    return parser


def _speed_options(add: Add) -> None:
    add("--offload", choices=("model", "block", "sequential"), help="keep weights off --device until they are needed")
    add("--low-memory", action="store_true", help="keep almost no second copy of the weights")
    add("--min-psnr", type=_number(1, 200), metavar="DB", help="allow lossy methods that keep this quality, such as 30")
    add("--search-seconds", type=_number(1), metavar="S", help="how long to search for those methods")


def _cache_dir(add: Add) -> None:
    add("--cache-dir", type=_path, metavar="DIR", help="where graphs are stored (default: STEPFOLD_CACHE)")


def _name(text: str) -> str:
    if not text:  # as from a shell variable that is not set
        raise argparse.ArgumentTypeError("it is empty; give a value, or leave the option out")
    return text


def _path(text: str) -> Path:
    return Path(os.path.expanduser(_name(text)))


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def _number(least: float, most: float = 1_000_000) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least} to {most}, written like 1 or 1.0")
        return value

    return parse
