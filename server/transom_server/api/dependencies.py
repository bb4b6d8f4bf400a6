"""What routes are given: the service, their exchange, and a body that was parsed off the event loop."""

import functools
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute

from transom_server.api.body import parse_json
from transom_server.exchange import Exchange
from transom_server.service import Service


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _exchange(request: Request) -> Exchange:
    exchange: Exchange = request.state.exchange
    return exchange


ServiceDependency = Annotated[Service, Depends(_service)]
ExchangeDependency = Annotated[Exchange, Depends(_exchange)]


class _GatedRequest(Request):
    """The gate has read its body, and checked it against the limits."""

    async def body(self) -> bytes:
        return (await _exchange(self)).body

    async def json(self) -> Any:
        service = await _service(self)
        body = await self.body()
        return await service.off_loop(functools.partial(parse_json, body), len(body))


class JsonRoute(APIRoute):
    """The class of every route that takes a body."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_gated(request: Request) -> Response:
            return await handle(_GatedRequest(request.scope, request.receive))

        return handle_gated
