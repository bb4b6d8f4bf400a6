"""`/health`, `/metrics`, `/version` and `/v1/models`."""

from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from transom_server.api.dependencies import ServiceDependency
from transom_server.service import Service
from transom_server.version import installed_version

router = APIRouter()


@router.get("/health")
async def health(service: ServiceDependency) -> Response:
    service.check_health()
    return Response()


@router.get("/metrics")
async def metrics(service: ServiceDependency) -> Response:
    return Response(generate_latest(service.metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/version")
async def version() -> dict[str, str]:
    return {"version": installed_version()}


@router.get("/v1/models")
async def list_models(service: ServiceDependency) -> dict[str, Any]:
    return {"object": "list", "data": [_model_card(service)]}


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, service: ServiceDependency) -> dict[str, Any]:
    service.check_model(name)
    return _model_card(service)


def _model_card(service: Service) -> dict[str, Any]:
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.created,
        "owned_by": "transom",
        "max_model_len": service.info.capacity.max_model_len,
        "inputs": service.encoder.input_kinds,
    }
