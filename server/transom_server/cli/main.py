"""Parses the command line. A command's own imports wait until it runs, so that help is quick."""

import argparse
import importlib
import logging
import os
import sys
from typing import NamedTuple, NoReturn

from transom.errors import TransomError
from transom.options import EngineOptions, Options
from transom.system.log_formats import json_line
from transom.system.logs import start_logging
from transom_server.cli.flags import add_flags, read_flags
from transom_server.options import BenchOptions, PlanOptions, ServerOptions
from transom_server.version import installed_version


class _Command(NamedTuple):
    """It runs `main(subject, *options)` in the module of its name."""

    purpose: str
    subject: str
    subject_help: str
    options: tuple[type[Options], ...]


_MODEL = "a hub id, a checkpoint folder, a GGUF file, hub-id:QUANT, a config.json, or a shape such as gemma-3-27b"
_COMMANDS = {
    "serve": _Command(
        "serve a model over the OpenAI and Anthropic APIs", "MODEL", _MODEL, (ServerOptions, EngineOptions)
    ),
    "plan": _Command("show how many sequences of a model fit in memory", "MODEL", _MODEL, (PlanOptions, EngineOptions)),
    "bench": _Command("load-test an OpenAI-compatible server", "URL", "such as http://127.0.0.1:8000", (BenchOptions,)),
}


class _Parser(argparse.ArgumentParser):
    """Its errors keep to the log's format."""

    def error(self, message: str) -> NoReturn:
        _exit_if_json(message, status=2)
        super().error(message)


def _exit_if_json(message: str, status: int) -> None:
    """`serve` reports a failed start as JSON if that was asked for, even where its other flags cannot be read."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--log-format", nargs="?", default=os.environ.get("TRANSOM_LOG_FORMAT"))
    if sys.argv[1:2] == ["serve"] and parser.parse_known_args()[0].log_format == "json":
        print(json_line(__name__, logging.CRITICAL, message), file=sys.stderr)
        sys.exit(status)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("transom", description="An inference server for Gemma and its kin.")
    parser.add_argument("--version", action="version", version=f"transom {installed_version()}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        epilog = "Each flag can also be set as a variable: TRANSOM_SOME_FLAG for --some-flag, unless it names another."
        subparser = subparsers.add_parser(name, help=command.purpose, epilog=epilog, allow_abbrev=False)
        subparser.add_argument("subject", metavar=command.subject, help=command.subject_help)
        for options in command.options:
            add_flags(subparser, options)
    return parser


def main() -> None:
    parser = _parser()
    arguments, unknown = parser.parse_known_args()
    if unknown:
        flags = [word.partition("=")[0] for word in unknown if word.startswith("-")] or unknown
        parser.error(f"unknown arguments: {' '.join(flags)}. If they are vLLM's, see docs/from-vllm.md.")
    try:
        options = [read_flags(arguments, each) for each in _COMMANDS[arguments.command].options]
        if isinstance(options[0], ServerOptions):  # before the imports, which may warn
            start_logging(options[0].log_level, options[0].log_format)
        importlib.import_module(f"{__package__}.{arguments.command}").main(arguments.subject, *options)
    except TransomError as error:
        _exit_if_json(str(error), status=1)
        sys.exit(f"transom: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        sys.exit(141)
