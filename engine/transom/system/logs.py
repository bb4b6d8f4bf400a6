"""The log, which the server's processes share: one stream, one level and one format."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import TracebackType
from typing import TextIO

from transom.system.log_formats import JsonFormatter, TextFormatter
from transom.system.stray_output import StrayOutput

logger = logging.getLogger(__name__)

_LEVEL_VARIABLE = "TRANSOM_LOG_LEVEL"
_FORMAT_VARIABLE = "TRANSOM_LOG_FORMAT"
_OWN_LOGGERS = ("transom", "transom_kernels", "transom_server")
_LIBRARY_LOGGERS = ("opentelemetry", "py.warnings", "uvicorn")  # never below warnings: their details may quote a caller

_request_id: ContextVar[str] = ContextVar("request_id", default="")


def start_logging(level: str, log_format: str) -> None:
    """In the first process, before it starts any other, and before it imports a library that draws progress bars."""
    os.environ[_LEVEL_VARIABLE] = level
    os.environ[_FORMAT_VARIABLE] = log_format
    if log_format == "json" or not sys.stderr.isatty():
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    handler = join_log()
    if log_format == "json":
        StrayOutput(handler).capture()


def join_log() -> "logging.StreamHandler[TextIO]":
    """Write this process's records, warnings and last traceback as the first process chose."""
    level = logging.getLevelNamesMapping()[os.environ.get(_LEVEL_VARIABLE, "info").upper()]
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter() if os.environ.get(_FORMAT_VARIABLE) == "json" else TextFormatter())
    handler.addFilter(_name_the_request)
    logging.getLogger().setLevel(max(level, logging.WARNING))
    for name in _OWN_LOGGERS:
        logging.getLogger(name).setLevel(level)
    for name in (*_OWN_LOGGERS, *_LIBRARY_LOGGERS):
        logging.getLogger(name).addHandler(handler)
    logging.lastResort = handler  # on the root, it would repeat the libraries that have handlers of their own
    logging.captureWarnings(True)
    sys.excepthook = _log_crash
    return handler


@contextlib.contextmanager
def about_request(request_id: str) -> Iterator[None]:
    """Whatever is logged within this block, or by tasks that it starts, carries the id."""
    token = _request_id.set(request_id)
    try:
        yield
    finally:
        _request_id.reset(token)


def _name_the_request(record: logging.LogRecord) -> bool:
    if request_id := _request_id.get():
        record.__dict__.setdefault("fields", {"request_id": request_id})
    return True


def _log_crash(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    logger.critical("The process failed.", exc_info=(kind, error, trace))
