"""What routes are given beside their bodies."""

from typing import Annotated

from fastapi import Depends, Request

from transom_server.service import Service


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _body_bytes(request: Request) -> int:
    return len(await request.body())


ServiceDependency = Annotated[Service, Depends(_service)]
BodyBytes = Annotated[int, Depends(_body_bytes)]
