"""From image URLs to files' bytes."""

import asyncio
import base64
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import aiohttp
from yarl import URL

from transom.errors import TransomError
from transom.frontend.claims import Claim
from transom.frontend.media.errors import bad_image

MAX_BYTES = 20 * 2**20
MAX_REDIRECTS = 5
MAX_URL_LENGTH = 16_384
FETCH_SECONDS = 15.0  # for all of a request's images together


def read_urls(urls: Sequence[str], hosts: Collection[str], claim: Claim) -> list[bytes]:
    """Nothing is fetched unless every URL is allowed. The files' bytes are added to `claim`."""
    files = {}
    remote = {}
    for index, url in enumerate(urls):
        if url[:5].lower() == "data:":
            files[index] = _inline(index, url)
            claim.add(len(files[index]), "its images' files")
        else:
            remote[index] = _allowed(index, url, hosts)
    if remote:
        with ThreadPoolExecutor(1) as pool:  # the caller's thread may run an event loop, as a notebook's does
            files |= pool.submit(asyncio.run, _fetch_all(remote, hosts, claim)).result()
    return [files[index] for index in range(len(urls))]


def _check_size(index: int, size: int) -> None:
    if size > MAX_BYTES:
        raise bad_image(index, f"is larger than the limit of {MAX_BYTES // 2**20} MiB")


def _inline(index: int, url: str) -> bytes:
    header, _, payload = url.partition(",")
    if header[-7:].lower() != ";base64":
        raise bad_image(index, "must have the form data:image/png;base64,... to be a data URL")
    _check_size(index, (len(payload) - payload.count("\n") - payload.count("\r")) * 3 // 4 - payload[-2:].count("="))
    try:  # clients differ in alphabet, padding and line breaks
        return base64.b64decode(payload + "==", altchars=b"-_")
    except ValueError:
        raise bad_image(index, "is not valid base64") from None


def _allowed(index: int, text: str, hosts: Collection[str], redirected_from: URL | None = None) -> URL:
    """The URL is parsed once, by the client that connects, so the host that is checked is the host that is reached."""
    verb = "redirects to" if redirected_from else "has"
    try:
        url = URL(text if len(text) <= MAX_URL_LENGTH else "")
        url = redirected_from.join(url) if redirected_from else url
        names = {url.host, url.raw_host, f"{url.host_subcomponent}:{url.port}"}
    except ValueError:
        raise bad_image(index, f"{verb} a malformed URL") from None
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise bad_image(index, f"{verb} a URL that is neither a data URL nor a valid http(s) one")
    if names.isdisjoint(host.lower() for host in hosts):
        raise bad_image(
            index, f"{verb} a URL on {url.raw_host[:100]}, which --allowed-media-domains does not list; send a data URL"
        )
    return url


async def _fetch_all(urls: dict[int, URL], hosts: Collection[str], claim: Claim) -> dict[int, bytes]:
    headers = {"User-Agent": "transom", "Accept-Encoding": "identity"}
    async with aiohttp.ClientSession(
        headers=headers, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
    ) as session:
        try:
            async with asyncio.TaskGroup() as group:
                fetches = {index: _fetch(session, index, url, hosts, claim) for index, url in urls.items()}
                tasks = {index: group.create_task(fetch) for index, fetch in fetches.items()}
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
    return {index: task.result() for index, task in tasks.items()}


async def _fetch(session: aiohttp.ClientSession, index: int, url: URL, hosts: Collection[str], claim: Claim) -> bytes:
    try:
        async with asyncio.timeout(FETCH_SECONDS):
            for _ in range(MAX_REDIRECTS + 1):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in (301, 302, 303, 307, 308):
                        return await _body(index, response, claim)
                    url = _allowed(index, response.headers.get("Location", ""), hosts, url)
    except TransomError:
        raise
    except TimeoutError:
        raise bad_image(index, f"did not arrive from {url.host} within {FETCH_SECONDS:g} seconds") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise bad_image(index, f"could not be fetched from {url.host} ({type(error).__name__})") from None
    raise bad_image(index, f"redirects more than {MAX_REDIRECTS} times")


async def _body(index: int, response: aiohttp.ClientResponse, claim: Claim) -> bytes:
    if response.status != 200:
        raise bad_image(index, f"could not be fetched: {response.url.host} answered {response.status}")
    _check_size(index, response.content_length or 0)
    body = bytearray()
    async for piece in response.content.iter_any():
        claim.add(len(piece), "its images' files")
        body += piece
        _check_size(index, len(body))
    return bytes(body)
