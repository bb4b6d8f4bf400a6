"""Errors that name what the client sent, whichever protocol it spoke."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from transom.errors import RequestError


def refusal(where: str, problem: str) -> RequestError:
    """`where` is a path into the request, such as `input[3].content[0]`. Its first field is the error's `param`."""
    field = re.split(r"[.\[]", where)[0]
    return RequestError(f"{where} {problem}.", field)


def quoted(value: Any) -> str:
    """A caller's value, short enough for a message."""
    return repr(str(value)[:100])


@contextlib.contextmanager
def sent_as(own: str, sent: str) -> Iterator[None]:
    """Shared code blames a field by its `own` name. Within this block, it is called what the client `sent`."""
    try:
        yield
    except RequestError as error:
        if error.param == own:
            error.param = sent
            error.args = (re.sub(rf"^{own}\b", sent, str(error)),)
        raise
