"""The log's two formats. A record's figures come as `extra={"fields": {...}}`, and None stands for unknown."""

import json
import logging
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

_PLAIN = re.compile(r"[\w./:@+{}-]+", re.ASCII)


class TextFormatter(logging.Formatter):
    """A line for people, with its fields as `name=value`."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        first_line, newline, rest = super().formatMessage(record).partition("\n")
        fields = "".join(f" {name}={_spelled(value)}" for name, value in _fields(record).items() if value is not None)
        return first_line + fields + newline + rest


class JsonFormatter(logging.Formatter):
    """One object on one line, in ASCII, so that no reader finds a line break inside it."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def json_line(logger_name: str, level: int, message: str) -> str:
    """For text that did not come through a logger."""
    return JsonFormatter().format(logging.LogRecord(logger_name, level, "", 0, message, args=None, exc_info=None))


def _fields(record: logging.LogRecord) -> Mapping[str, Any]:
    return getattr(record, "fields", {})


def _spelled(value: object) -> str:
    """Quoted if it could pass for another field or another line."""
    return json.dumps(value) if isinstance(value, str) and not _PLAIN.fullmatch(value) else str(value)
