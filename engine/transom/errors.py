"""Errors whose message is written for the user."""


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
