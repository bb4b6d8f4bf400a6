"""Turns an options class into flags and `TRANSOM_*` variables."""

import argparse
import dataclasses
import os
from typing import Any, TypeVar

from transom.options import Options, flag_name

OptionsT = TypeVar("OptionsT", bound=Options)


def add_flags(parser: argparse.ArgumentParser, options: type[Options]) -> None:
    for field in dataclasses.fields(options):
        settings: dict[str, Any] = {"help": field.metadata["help"]}
        if isinstance(field.default, bool):
            settings["action"] = argparse.BooleanOptionalAction
        else:
            settings["metavar"] = "|".join(field.metadata["choices"] or [field.name.rpartition("_")[2].upper()])
            settings["help"] += "" if not field.default else f" (default: {field.default})"
            if variable := field.metadata["variable"]:
                settings["help"] += f" (variable: {variable})"
            settings["action"] = "append" if field.default == () else "store"
        parser.add_argument(flag_name(field.name), **settings)


def read_flags(arguments: argparse.Namespace, options: type[OptionsT]) -> OptionsT:
    values = {}
    for field in dataclasses.fields(options):
        given = getattr(arguments, field.name)
        if isinstance(given, list):
            given = ",".join(given)
        if given is None:
            given = os.environ.get(field.metadata["variable"] or f"TRANSOM_{field.name.upper()}")
        if given is not None:
            values[field.name] = given
    return options(**values)
