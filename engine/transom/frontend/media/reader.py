"""From a chat's image URLs to runs of prompt tokens."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from transom.description.spec import ModelSpec
from transom.errors import RequestError
from transom.frontend.claims import Claim
from transom.frontend.media.errors import bad_image
from transom.frontend.media.jobs import load_preprocessor, read_views
from transom.frontend.sandbox.jobs import JobError, Limits
from transom.frontend.sandbox.worker import Worker
from transom.loading.checkpoint import Checkpoint
from transom.loading.vision import describe_vision, why_no_images
from transom.models.vision import Vision
from transom.options import EngineOptions
from transom.protocol.request import Span

T = TypeVar("T")

MAX_IMAGES = 32
MAX_REQUEST_PIXELS = 2**28

_JOB_SECONDS = 30
_JOB_BYTES = 64 << 20  # beside the file and its pixels: metadata, and the processor's results
_FILE_COPIES = 4  # on its way to a job


class Picture(NamedTuple):
    views: tuple[Span, ...]  # the whole image, then any crops
    text: str  # what replaces its placeholder


class ImageReader:
    """Fetches a chat's images, has a worker decode them, and finds their tokens. Threads may share it."""

    def __init__(self, vision: Vision | None, hosts: Sequence[str], refusal: str | None, spec: ModelSpec) -> None:
        self.accepts_images = vision is not None
        self.worker = Worker(load_preprocessor, vision)
        self._hosts = hosts
        self._refusal = refusal
        self._embedding_bytes = 4 * spec.hidden_size
        self._bidirectional = spec.has_bidirectional_spans
        if vision is not None:
            self._markers = vision.markers
            self._soft_token_id = vision.soft_token_id

    def read(self, urls: Sequence[str], claim: Claim | None = None) -> list[Picture]:
        """Blocks while it fetches, decodes and resizes. Every header is checked before any pixel is decoded."""
        if not urls:
            return []
        if self._refusal:
            raise RequestError(self._refusal, "messages")
        if len(urls) > MAX_IMAGES:
            raise RequestError(f"This request has {len(urls)} images, and the limit is {MAX_IMAGES}.", "messages")
        from transom.frontend.media.photos import read_header
        from transom.frontend.media.urls import read_urls

        claim = claim or Claim()
        files = read_urls(urls, self._hosts, claim)
        headers = [self._in_worker(read_header, index, file, 0, claim) for index, file in enumerate(files)]
        if (pixels := sum(header.pixels for header in headers)) > MAX_REQUEST_PIXELS:
            raise RequestError(
                f"The images have {pixels:,} pixels in all, and the limit is {MAX_REQUEST_PIXELS:,}.", "messages"
            )
        pictures = []
        claimed = 0
        for index, (file, header) in enumerate(zip(files, headers, strict=True)):
            views = self._in_worker(read_views, index, file, header.working_bytes, claim)
            pictures.append(self._picture(views))
            # The rest are taken to be like those so far. Or many requests would each get halfway, and none finish.
            expected = sum(map(self._held_bytes, pictures)) * len(files) // len(pictures)
            claim.add(max(0, expected - claimed), "its images")
            claimed = max(claimed, expected)
        claim.release(claimed - sum(map(self._held_bytes, pictures)) + sum(map(len, files)))
        return pictures

    def expand(self, text: str, pictures: Sequence[Picture]) -> str:
        """A rendered chat, with each placeholder replaced by its picture's tokens."""
        if not pictures:
            return text
        first, *rest = text.split(self._markers.placeholder)
        if len(rest) != len(pictures):
            raise RequestError(
                f"The chat template shows {len(rest)} images where the messages hold {len(pictures)}; "
                "put images in user messages.",
                "messages",
            )
        return first + "".join(picture.text + after for picture, after in zip(pictures, rest, strict=True))

    def locate(self, token_ids: Sequence[int], pictures: Sequence[Picture]) -> tuple[Span, ...]:
        """Each view, with the place of its soft tokens in the expanded text's tokens."""
        if not pictures:
            return ()
        runs = []
        position = 0
        for is_soft, tokens in itertools.groupby(token_ids, lambda token: token == self._soft_token_id):
            length = sum(1 for _ in tokens)
            if is_soft:
                runs.append((position, length))
            position += length
        views = [view for picture in pictures for view in picture.views]
        if [length for _, length in runs] != [view.length for view in views]:
            raise RequestError(
                f"The prompt's {self._markers.soft} tokens (id {self._soft_token_id}) do not match its images; "
                "check that the tokenizer and the chat template are this model's own.",
                "messages",
            )
        return tuple(
            dataclasses.replace(view, start=start, indivisible=self._bidirectional, bidirectional=self._bidirectional)
            for view, (start, _) in zip(views, runs, strict=True)
        )

    def _in_worker(self, job: Callable[[int, bytes], T], index: int, file: bytes, pixel_bytes: int, claim: Claim) -> T:
        limits = Limits(_JOB_SECONDS, _JOB_BYTES + _FILE_COPIES * len(file) + pixel_bytes)
        try:
            return self.worker.run(job, index, file, limits=limits, claim=claim)
        except JobError as error:
            raise bad_image(index, f"cannot be read: {error}") from None

    def _held_bytes(self, picture: Picture) -> int:
        """Both processes keep its pixels, and the engine also keeps the rows that the tower makes of them."""
        pixels = sum(array.nbytes for view in picture.views for array in (view.encoder_inputs or {}).values())
        tokens = sum(view.length for view in picture.views)
        return 2 * pixels + tokens * self._embedding_bytes

    def _picture(self, views: tuple[Span, ...]) -> Picture:
        markers = self._markers
        text, *crops = (markers.before + markers.soft * view.length + markers.after for view in views)
        if crops:
            text = markers.with_crops.format(image=text, crops=" ".join(crops))
        return Picture(views, text)


def open_image_reader(checkpoint: Checkpoint, options: EngineOptions) -> ImageReader:
    vision = describe_vision(checkpoint, options)
    refusal = why_no_images(checkpoint, options)
    return ImageReader(vision, options.allowed_media_domains, refusal, checkpoint.spec)
