"""Puts the routes together."""

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from transom_server.api import chat, completions, dashboard, messages, responses, status, tokenize
from transom_server.api.errors import refuse
from transom_server.api.gate import Gate
from transom_server.service import Service
from transom_server.version import installed_version


def create_app(service: Service) -> FastAPI:
    # The stock documentation pages load scripts from other hosts.
    app = FastAPI(title="Transom", version=installed_version(), docs_url=None, redoc_url=None)
    app.state.service = service
    for module in (chat, completions, responses, messages, tokenize, status, dashboard):
        app.include_router(module.router)
    for kind in (RequestValidationError, HTTPException):  # FastAPI would answer these itself; the gate has the rest
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Gate, service=service)
    return app
