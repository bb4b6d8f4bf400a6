"""The dashboard's files, and its list of requests. All else that it shows, it reads from `/metrics`."""

import heapq
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from transom_server.api.dependencies import ServiceDependency
from transom_server.exchange import Exchange
from transom_server.page_files import PAGE_FILES, media_type_of
from transom_server.record import REQUEST_LIST_ROUTE
from transom_server.service import Service

router = APIRouter(include_in_schema=False)

_MOST_LISTED = 50
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


@router.get(REQUEST_LIST_ROUTE)
async def list_requests(service: ServiceDependency) -> Response:
    journal = service.journal
    listed = heapq.nsmallest(_MOST_LISTED, journal.active.values(), key=_holds_no_pages)
    body = {
        "active_count": len(journal.active),
        "active": [_describe(exchange, service) for exchange in listed],
        "recent": [record.facts() for record in journal.recent],
    }
    return JSONResponse(body, headers={"Cache-Control": "no-store"})


def _holds_no_pages(exchange: Exchange) -> bool:
    work = exchange.record.work
    return not (work and work.running)


def _describe(exchange: Exchange, service: Service) -> dict[str, Any]:
    work = exchange.record.work
    pages = sum(service.engine.held_pages.get(each, 0) for each in work.running) if work else 0
    return exchange.record.facts() | {
        "state": work.state if work else "preparing",
        "cache_bytes": pages * service.info.capacity.layout.page_bytes,
        "held_bytes": exchange.claim.held,
    }


async def _page_file(request: Request) -> Response:
    path = request.scope["path"]
    return Response(PAGE_FILES[path].read_bytes(), headers=_HEADERS, media_type=media_type_of(path))


for _path in PAGE_FILES:
    router.add_api_route(_path, _page_file)
