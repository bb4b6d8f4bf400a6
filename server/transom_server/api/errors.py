"""Every failure, as OpenAI's error object, or as Anthropic's on its routes."""

import json
import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from transom.errors import OverloadedError, RequestError, TooLargeError, describe_fault
from transom.frontend.prompts import TooLongError
from transom_server.engine_client import EngineDownError
from transom_server.reasons import QueueFullError, QueueTimeoutError, reason_of
from transom_server.record import GENERATING_ROUTES, record_of
from transom_server.service import UnknownModelError

logger = logging.getLogger(__name__)

_STATUSES = [
    (UnknownModelError, 404),
    (TooLargeError, 413),
    (RequestError, 400),
    (OverloadedError, 429),
    (EngineDownError, 503),
]
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "service_unavailable",
}
_ANTHROPIC_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}  # where they differ


def error_object(error: Exception) -> tuple[int, dict[str, Any]]:
    error = _unwrapped(error)
    if isinstance(error, HTTPException):
        status = error.status_code
        message = error.detail
    else:
        status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
        message = describe_fault(error, logger)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    param = error.param if isinstance(error, RequestError) else None
    code = error.code if isinstance(error, RequestError | QueueFullError | QueueTimeoutError) else None
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def anthropic_error_object(error: Exception) -> tuple[int, dict[str, Any]]:
    status, body = error_object(error)
    kind = _ANTHROPIC_TYPES.get(status, body["error"]["type"])
    message = body["error"]["message"]
    if isinstance(error, TooLongError):  # agents match on this wording, and then compact their history
        message = f"prompt is too long: {error.length} tokens > {error.limit - 1} maximum"
    return status, {"type": "error", "error": {"type": kind, "message": message}}


def error_response(error: Exception, path: str) -> Response:
    status, body = anthropic_error_object(error) if path.startswith("/v1/messages") else error_object(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if status in (429, 503):
        headers["Retry-After"] = "1"
    return Response(json.dumps(body), status, headers, "application/json")


async def refuse(request: Request, error: Exception) -> Response:
    """Answer a request with an error, and record why."""
    response = error_response(error, request.scope["path"])
    record = record_of(request.scope)
    record.note_error(reason_of(_unwrapped(error)))
    if record.work is None:  # otherwise its generation counts it
        count_unstarted(request, "error" if response.status_code == 500 else "rejected")
    return response


def count_unstarted(request: Request, outcome: str) -> None:
    if request.method == "POST" and request.scope["path"] in GENERATING_ROUTES:
        request.app.state.service.metrics.count_request(outcome)


def _unwrapped(error: Exception) -> Exception:
    if isinstance(error, RequestValidationError):
        return _as_request_error(error)
    if isinstance(error, HTTPException) and isinstance(error.__cause__, RequestError):  # FastAPI wraps a parser's
        return error.__cause__
    return error


def _as_request_error(error: RequestValidationError) -> RequestError:
    first = error.errors()[0]
    if isinstance(cause := first.get("ctx", {}).get("error"), RequestError):
        return cause
    if len(first["loc"]) == 1:
        return RequestError("The body must be a JSON object, sent with Content-Type: application/json.")
    param = str(first["loc"][1])[:100]
    if first["type"] == "extra_forbidden":
        return RequestError(f"{str(first['loc'][-1])[:100]} is not supported.", param, "unsupported_parameter")
    return RequestError(f"{param}: {first['msg']}.", param)
