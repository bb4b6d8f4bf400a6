"""How a caller hears of a bad image."""

from transom.errors import RequestError


def bad_image(index: int, fault: str) -> RequestError:
    return RequestError(f"Image {index + 1} {fault}.", "messages", "invalid_image")
