"""From a file's bytes to upright RGB pixels, as a viewer shows them. It runs in a worker."""

import contextlib
import io
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from transom.frontend.media.errors import bad_image

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 2**26
MAX_SIDE = 2**15
MAX_JPEG_SCANS = 500  # each is a pass over every pixel, and can take a dozen bytes; encoders write about ten

_TOO_LARGE = f"the limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"
# A larger photo is halved first. That leaves more pixels than any tower takes, and a quarter of the memory.
_MOST_KEPT_PIXELS = 2**24
_STRIP_ROWS = 64
# Bytes for each pixel, at the peak. Decoders of progressive JPEG and of WebP keep whole planes of their own.
_DECODING_BYTES = 6
_PROGRESSIVE_BYTES = 14
_WEBP_BYTES = 20
_RESIZING_BYTES = 20


class Header(NamedTuple):
    pixels: int
    working_bytes: int  # to decode and resize it


def read_header(index: int, file: bytes) -> Header:
    """Checks the limits on one image, and decodes no pixel."""
    with _opened(index, file) as image:
        width, height = image.size
        kind = image.format
        progressive = bool(image.info.get("progressive"))
    pixels = width * height
    if pixels > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise bad_image(index, f"is too large at {width} x {height}: {_TOO_LARGE}")
    if kind in ("JPEG", "MPO") and file.count(b"\xff\xda") > MAX_JPEG_SCANS:
        raise bad_image(index, f"is a JPEG of more than {MAX_JPEG_SCANS} scans")
    decoding = _WEBP_BYTES if kind == "WEBP" else _PROGRESSIVE_BYTES if progressive else _DECODING_BYTES
    kept = pixels // _reduction(pixels) ** 2
    return Header(pixels, max(decoding * pixels, _RESIZING_BYTES * kept))


def decode(index: int, file: bytes) -> Image.Image:
    with _opened(index, file) as image:
        image.load()
        photo = _reduced_rgb(image)
        photo.info = {key: value for key, value in image.info.items() if key != "transparency"}
        image.close()
    try:
        ImageOps.exif_transpose(photo, in_place=True)
    except MemoryError:
        raise
    except Exception:  # damaged metadata need not cost the picture
        pass
    return photo


@contextlib.contextmanager
def _opened(index: int, file: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(file), formats=FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise bad_image(index, "is not a JPEG, PNG, WebP, GIF or BMP file") from None
    except Image.DecompressionBombError:
        raise bad_image(index, f"is too large: {_TOO_LARGE}") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types
        raise bad_image(index, f"is truncated or damaged ({str(error)[:100]})") from None


def _reduction(pixels: int) -> int:
    return math.ceil(math.sqrt(max(1, pixels) / _MOST_KEPT_PIXELS))


def _reduced_rgb(image: Image.Image) -> Image.Image:
    """A strip at a time, since each conversion makes a copy."""
    width, height = image.size
    factor = _reduction(width * height)
    photo = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
    rows = _STRIP_ROWS * factor
    for top in range(0, height, rows):
        strip = image.crop((0, top, width, min(height, top + rows)))
        photo.paste(_rgb(strip).reduce(factor), (0, top // factor))
    return photo


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
