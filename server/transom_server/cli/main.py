"""Parses the command line. A command's own imports wait until it runs, so that help is quick."""

import argparse
import sys

from transom.errors import TransomError
from transom.options import EngineOptions
from transom_server.cli.flags import add_flags, read_flags
from transom_server.options import ServerOptions


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("transom", description="An inference server for Gemma and its kin.")
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser(
        "serve",
        help="serve a model over the OpenAI API",
        epilog="Each flag can also be set as a variable: TRANSOM_MAX_MODEL_LEN for --max-model-len.",
        allow_abbrev=False,
    )
    serve.add_argument("model", metavar="MODEL", help="a hub id, a checkpoint folder, a GGUF file, or hub-id:QUANT")
    add_flags(serve, ServerOptions)
    add_flags(serve, EngineOptions)
    return parser


def main() -> None:
    parser = _parser()
    arguments, unknown = parser.parse_known_args()
    if unknown:
        flags = [word.partition("=")[0] for word in unknown if word.startswith("-")] or unknown
        parser.error(f"unknown arguments: {' '.join(flags)}. If they are vLLM's, see docs/from-vllm.md.")
    try:
        server_options, engine_options = read_flags(arguments, ServerOptions), read_flags(arguments, EngineOptions)
        from transom_server.cli.serve import serve

        serve(arguments.model, server_options, engine_options)
    except TransomError as error:
        sys.exit(f"transom: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
