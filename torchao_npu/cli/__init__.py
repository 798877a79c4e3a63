"""The `torchao-npu` command: arguments and printing."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__
from . import bench, doctor, evaluate, export, generate, inspect, quantize

COMMANDS: dict[str, Any] = {
    "quantize": quantize,
    "generate": generate,
    "eval": evaluate,
    "export": export,
    "inspect": inspect,
    "bench": bench,
    "doctor": doctor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="torchao-npu", description="Quantize language models and run them.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    arguments = parser.parse_args(argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Being told to stop must clean up half-written files, as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return COMMANDS[arguments.command].run(arguments) or 0
    except KeyboardInterrupt:
        _say("interrupted.")
        return 130
    except (ValueError, OSError, ImportError, NotImplementedError) as error:
        _say(str(error).strip().partition("\n")[0] or type(error).__name__)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)


def _say(message: str) -> None:
    print(f"torchao-npu: {message}", file=sys.stderr)
