"""Why a request did not succeed, as one word from a fixed list. A message may quote the caller; these do not."""

from starlette.exceptions import HTTPException

from transom.errors import INTERNAL_ERROR, GenerationError, OverloadedError, RequestError, TransomError
from transom_server.engine_client import EngineDownError

SHUTTING_DOWN = "The server is shutting down."
CLIENT_DISCONNECTED = "client_disconnected"


class QueueFullError(OverloadedError):
    code = "queue_full"


class QueueTimeoutError(OverloadedError):
    code = "queue_timeout"


class StalledReaderError(GenerationError):
    code = "client_stopped_reading"


_BY_STATUS = {
    401: "invalid_api_key",
    403: "origin_not_allowed",
    404: "not_found",
    405: "method_not_allowed",
    408: "request_timeout",
    413: "request_too_large",
    429: "overloaded",
    431: "head_too_large",
}
REFUSALS = (
    *_BY_STATUS.values(),
    "invalid_request",
    "context_length_exceeded",
    "invalid_image",
    "model_not_found",
    "unsupported_parameter",
    QueueFullError.code,
    QueueTimeoutError.code,
    "engine_down",
    "shutting_down",
)


def reason_of(error: Exception) -> str:
    match error:
        case HTTPException():
            return _BY_STATUS.get(error.status_code, "invalid_request")
        case RequestError():
            return error.code if error.code and error.code in REFUSALS else "invalid_request"
        case QueueFullError() | QueueTimeoutError() | StalledReaderError():
            return error.code
        case OverloadedError():
            return "overloaded"
        case EngineDownError():
            return "shutting_down" if str(error) == SHUTTING_DOWN else "engine_down"
        case TransomError() if str(error) != INTERNAL_ERROR:
            return "generation_failed"
    return "internal_error"
