"""The `onnxrnn` command."""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    options = (parser := _parser()).parse_args(argv)
    if options.command == "convert" and options.aot and options.output.suffix != ".pt2":
        parser.error(f"--aot needs an output that ends in .pt2, got {str(options.output)!r}")
    # Imported here, so that --help and a wrong option do not wait for onnx.
    from .console import in_short, tell

    command = importlib.import_module(f"{__name__}.{options.command}")
    try:
        status = command.run(options)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        tell("onnxrnn: interrupted")
        return _INTERRUPTED
    except Exception as error:
        _drop_unwritable_output()
        if isinstance(error, BrokenPipeError):  # such as `| head`
            return 1
        if options.traceback:
            raise
        tell(f"onnxrnn: error: {in_short(error)}")
        return 1


def _drop_unwritable_output() -> None:
    """Python would fail again on flushing it at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


class _ByName(argparse.Action):
    """Collects NAME=VALUE options in a dict."""

    def __call__(self, parser: Any, namespace: Any, pair: Any, option_string: Any = None) -> None:
        name, value = pair
        if name in (given := getattr(namespace, self.dest)):
            parser.error(f"{option_string} names {name!r} twice")
        setattr(namespace, self.dest, given | {name: value})


def _parser() -> argparse.ArgumentParser:
    common = _Parser(add_help=False)
    common.add_argument("model", metavar="MODEL", type=Path, help="an ONNX file")
    common.add_argument(
        "--constant",
        action=_ByName,
        type=_constant,
        default={},
        dest="constants",
        metavar="INPUT=VALUE",
        help="fix an input's value, such as sr=16000; may be repeated",
    )
    common.add_argument(
        "--shape",
        action=_ByName,
        type=_shape,
        default={},
        dest="shapes",
        metavar="INPUT=SIZES",
        help="fix sizes of an input, such as input=batch,576; may be repeated",
    )
    common.add_argument(
        "--output-value",
        action="append",
        dest="outputs",
        metavar="NAME",
        help="return this value in place of the model's outputs; may be repeated",
    )
    common.add_argument("--traceback", action="store_true", help="show errors in full")

    parser = _Parser(prog="onnxrnn", description="Recurrent ONNX models in PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, parents=[common], help=summary, description=summary)

    inspect = add("inspect", "list the inputs, outputs, recurrent nodes and unsupported operators")
    inspect.add_argument("--weights", action="store_true", help="also the weights that can train")
    inspect.add_argument(
        "--values", action="store_true", help="also the values that can be outputs"
    )
    convert = add("convert", "write the model fused, as TorchScript, or as an exported program")
    convert.add_argument(
        "-o",
        "--output",
        "--out",  # no longer a prefix of one option alone
        required=True,
        type=_output,
        metavar="OUT",
        help="a .onnxrnn file for the fused model, a .pt file for TorchScript, or a .pt2 file for "
        "torch.export and --aot",
    )
    convert.add_argument(
        "--no-verify", action="store_true", help="do not compare with ONNX Runtime"
    )
    convert.add_argument(
        "--aot", action="store_true", help="freeze, and compile an AOTInductor package"
    )
    bench = add("bench", "time the model in PyTorch and in ONNX Runtime")
    bench.add_argument("--threads", type=_positive, default=1, metavar="N", help="default: 1")
    bench.add_argument(
        "--no-aot", action="store_true", help="leave out AOTInductor, which is slow to compile"
    )
    for command in (convert, bench):
        command.add_argument(
            "--freeze",
            nargs="?",
            const="float32",
            choices=("float32", "float16", "bfloat16", "int8"),
            help="pack the weights, in float32 unless another type is given",
        )
    return parser


def _split(text: str, form: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected {form}, got {text!r}")
    return name, value


def _constant(text: str) -> tuple[str, Any]:
    name, value = _split(text, "INPUT=VALUE")
    for candidate in (value.lower(), f"[{value}]"):
        try:
            if value:
                return name, json.loads(candidate)
        except json.JSONDecodeError:
            continue
    raise argparse.ArgumentTypeError(f"expected a number, a list, true or false, got {value!r}")


def _shape(text: str) -> tuple[str, list[int | str | None]]:
    name, sizes = _split(text, "INPUT=SIZES")
    axes = [axis.strip() for axis in sizes.split(",")] if sizes else []
    for axis in axes:
        if not (axis.isdecimal() or axis[:1].isidentifier() or axis == "?"):
            raise argparse.ArgumentTypeError(f"expected a size, a name or ?, got {axis!r}")
    return name, [int(axis) if axis.isdecimal() else None if axis == "?" else axis for axis in axes]


def _output(text: str) -> Path:
    if Path(text).suffix not in (".onnxrnn", ".pt", ".pt2"):
        raise argparse.ArgumentTypeError(
            f"expected a name ending in .onnxrnn, .pt or .pt2, got {text!r}"
        )
    return Path(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)
