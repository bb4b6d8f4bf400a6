"""Errors whose message is written for the user."""

import logging
import traceback

INTERNAL_ERROR = "Internal error; see the server's log."


class TransomError(Exception):
    pass


class StartupError(TransomError):
    """The model or the options cannot be served. The message says what to do."""


class RequestError(TransomError, ValueError):
    """One request is refused."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class GenerationError(TransomError):
    """An accepted request failed."""


class TooLargeError(RequestError):
    """One request would hold more memory than all requests may, so it can never be served."""


class OverloadedError(TransomError):
    """Other requests are using what this one needs. It may be sent again."""


class AbandonedError(TransomError):
    """Nobody waits for this request's answer any more."""


def describe_fault(error: BaseException, logger: logging.Logger) -> str:
    """What a caller is told of an error. A bug is also logged, without its message, which may quote a request."""
    if isinstance(error, TransomError):
        return str(error)
    trace = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s:\n%s", type(error).__name__, trace.rstrip())
    return INTERNAL_ERROR
