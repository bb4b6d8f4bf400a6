"""Remote images, from a server that the test starts. It answers as 127.0.0.1, which is listed, and as localhost."""

import asyncio
import contextlib
import http.server
import threading
import time

import pytest
import tiny_vision
from tiny_vision import data_url, file_of, photo

from transom.errors import RequestError
from transom.frontend.media import urls

FILE = file_of(photo(0))


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        redirects = {"/moved": "photo", "/loop": "/loop", "/away": f"http://localhost:{self.server.server_port}/photo"}
        self.send_response(302 if self.path in redirects else 404 if self.path == "/missing" else 200)
        if self.path in redirects:
            self.send_header("Location", redirects[self.path])
        if length := {"/huge": 2**30, "/cut": len(FILE) + 1}.get(self.path):
            self.send_header("Content-Length", str(length))
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(FILE)
            while self.path in ("/endless", "/slow"):
                self.wfile.write(bytes(2**20 if self.path == "/endless" else 1))
                time.sleep(0.02 * (self.path == "/slow"))

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def reader(vision_folder):
    return tiny_vision.reader(vision_folder("gemma3"), allowed_media_domains="127.0.0.1")


def test_listed_hosts_are_fetched_in_order(reader, site):
    async def in_a_notebook():
        return reader.read([f"{site.url}/photo", data_url(photo(1)), f"{site.url}/moved", data_url(FILE)])

    first, other, redirected, inline = (picture.views[0].digest for picture in asyncio.run(in_a_notebook()))
    assert first == redirected == inline != other


def test_other_hosts_are_never_asked(vision_folder, reader, site):
    port, folder = site.server_port, vision_folder("gemma3")
    cases = [
        (tiny_vision.reader(folder), f"{site.url}/photo"),
        (tiny_vision.reader(folder, allowed_media_domains=f"127.0.0.1:{port + 1}"), f"{site.url}/photo"),
        (reader, f"http://localhost:{port}/photo"),
        (reader, f"http://127.0.0.1@localhost:{port}/photo"),
        (reader, f"{site.url}/away"),
    ]
    for own, url in cases:
        with pytest.raises(RequestError, match="--allowed-media-domains does not list"):
            own.read([url])
    assert site.paths == ["/away"]
    assert tiny_vision.reader(folder, allowed_media_domains=f"LocalHost:{port}").read([cases[2][1]])


def test_local_files_are_not_read(reader, tmp_path):
    (tmp_path / "photo.png").write_bytes(FILE)
    for url in [str(tmp_path / "photo.png"), (tmp_path / "photo.png").as_uri()]:
        with pytest.raises(RequestError, match="neither a data URL"):
            reader.read([url])


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/missing", "answered 404"),
        ("/loop", "redirects more than 5 times"),
        ("/huge", "limit of 20 MiB"),
        ("/endless", "limit of 20 MiB"),
        ("/cut", "could not be fetched"),
        ("99999/photo", "malformed URL"),
    ],
)
def test_failed_fetches_name_the_cause(reader, site, path, words):
    with pytest.raises(RequestError, match=f"^Image 2 .*{words}"):
        reader.read([f"{site.url}/photo", site.url + path])


def test_a_trickle_runs_out_of_time(reader, site, monkeypatch):
    monkeypatch.setattr(urls, "FETCH_SECONDS", 0.2)
    with pytest.raises(RequestError, match="did not arrive"):
        reader.read([f"{site.url}/slow"])
