"""What the image worker runs. Its owner imports this file only to name the functions, so they import late."""

from typing import TYPE_CHECKING

from transom.errors import StartupError
from transom.models.vision import Vision
from transom.protocol.request import Span

if TYPE_CHECKING:
    from transom.media_worker.preprocessing import Preprocessor

_preprocessor: "Preprocessor"  # loaded once, and inherited by each job's fork


def load_preprocessor(vision: Vision) -> None:
    global _preprocessor
    import PIL.Image

    import transom.frontend.media.photos  # noqa: F401

    try:
        from transom.media_worker.preprocessing import Preprocessor

        _preprocessor = Preprocessor(vision)
        PIL.Image.init()
        _preprocessor.views(PIL.Image.new("RGB", (8, 8)))
    except Exception as error:  # transformers' checks raise many types
        raise StartupError(
            f"The image processor cannot be loaded ({' '.join(str(error).split())[:300]}). "
            "To serve text alone, add --language-model-only."
        ) from None


def read_views(index: int, file: bytes) -> tuple[Span, ...]:
    from transom.frontend.media.photos import decode

    return _preprocessor.views(decode(index, file))
