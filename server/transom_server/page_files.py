"""The dashboard's files, by the paths that they are served at."""

from importlib.resources import files
from pathlib import PurePath

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}

_FOLDER = files(__package__) / "dashboard"
PAGE_FILES = {
    "/" if file.name == "index.html" else f"/dashboard/{file.name}": file
    for file in _FOLDER.iterdir()
    if PurePath(file.name).suffix in _MEDIA_TYPES
}


def media_type_of(path: str) -> str:
    return _MEDIA_TYPES[PurePath(PAGE_FILES[path].name).suffix]
