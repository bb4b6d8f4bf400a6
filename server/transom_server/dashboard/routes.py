"""Serves the page's three files. The page reads `/metrics` as any scraper does."""

from importlib.resources import files

from fastapi import APIRouter, Request, Response

router = APIRouter(include_in_schema=False)

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/dashboard.css": ("dashboard.css", "text/css"),
    "/dashboard.js": ("dashboard.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


async def _page_file(request: Request) -> Response:
    name, media_type = PAGE_FILES[request.scope["path"]]
    return Response(files(__package__).joinpath(name).read_bytes(), headers=_HEADERS, media_type=media_type)


for _path in PAGE_FILES:
    router.add_api_route(_path, _page_file)
