"""Puts the routes together."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from transom_server.api import chat, completions, messages, responses, status, tokenize
from transom_server.api.errors import refuse
from transom_server.api.gate import Gate
from transom_server.dashboard import routes as dashboard
from transom_server.service import Service


def create_app(service: Service) -> FastAPI:
    # The stock documentation pages load scripts from other hosts.
    app = FastAPI(title="Transom", version=version("transom"), docs_url=None, redoc_url=None)
    app.state.service = service
    for module in (chat, completions, responses, messages, tokenize, status, dashboard):
        app.include_router(module.router)
    for kind in (RequestValidationError, HTTPException):  # FastAPI would answer these itself; the gate has the rest
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Gate, service=service)
    if origins := service.options.allowed_origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return app
