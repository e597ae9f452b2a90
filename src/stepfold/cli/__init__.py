"""The `stepfold` command. Nothing heavy is imported until the arguments have been read."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from stepfold import __version__
from stepfold.errors import StepfoldError, UsageError


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parser().parse_args(argv)
        import_module(f"stepfold.cli.{arguments.command}").run(arguments)
    except StepfoldError as error:
        print(f"stepfold: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("stepfold: interrupted", file=sys.stderr)
        return 130
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="stepfold", description="Run diffusion models faster, with the same result.")
    parser.add_argument("--version", action="version", version=f"stepfold {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    add = _model_command(commands, "generate", "make pictures with a diffusers model")
    add("--seed", type=_whole(0, 2**62), default=0, help="of the first picture; each next one adds 1 (default: 0)")
    add("--count", type=_whole(1, 1_000_000), default=1, help="how many pictures (default: 1)")
    add("--out", type=Path, default=Path("."), metavar="DIR", help="where the PNG files go (default: here)")
    add("--backend", default="auto", help="auto, torch, onnxruntime, openvino, inductor or tensorrt (default: auto)")
    add("--low-memory", action="store_true", help="keep almost no second copy of the weights")

    add = _model_command(commands, "export", "write each stage of a diffusers model as an ONNX file or a TensorRT plan")
    add("--out", type=Path, required=True, metavar="DIR", help="where the files go")
    add("--format", default="onnx", choices=("onnx", "tensorrt"))
    add("--dynamic", action="store_true", help="leave sizes free wherever the model allows")
    return parser


def _model_command(commands: "argparse._SubParsersAction[_Parser]", name: str, summary: str) -> Callable[..., object]:
    """Add a command that loads a model and performs a request. Return its `add_argument`."""
    add = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".").add_argument
    add("model", metavar="MODEL", help="a Hugging Face id, or a folder that save_pretrained wrote")
    add("--prompt", help="for models that take text")
    add("--steps", type=_whole(1, 10_000), help="denoising steps (default: the model's own)")
    add("--width", type=_whole(1, 16_384), help="in pixels (default: the model's own)")
    add("--height", type=_whole(1, 16_384), help="in pixels (default: the model's own)")
    add("--device", default="cpu", help="such as cpu or cuda:1 (default: cpu)")
    add("--dtype", default="float32", choices=("float32", "float16", "bfloat16"))
    add("--cache-dir", type=Path, metavar="DIR", help="where graphs are stored (default: STEPFOLD_CACHE)")
    return add
