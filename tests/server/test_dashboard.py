"""The page, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from serving import raw_request, serve


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_page()
        page.problems, page.addresses = [], []
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("request", lambda request: page.addresses.append(request.url))
        expect.set_options(timeout=30_000)
        yield page
        browser.close()
    assert not page.problems


def test_under_load_with_a_key_and_a_hostile_name(page, slow_folder):
    name = "<img src=x onerror=alert(1)>"
    with serve(slow_folder, "--api-key", "sesame", "--served-model-name", name) as server:
        page.goto(server.url)
        expect(page.locator("#tallest")).to_have_text("No sequence is running.")
        with raw_request(server, [5] * 3000, "Authorization: Bearer sesame\r\n"):
            expect(page.locator("#saved")).to_have_text(
                re.compile(r"saved \(6\d%\)")
            )  # a quarter, with heads padded to 32
            expect(page.locator("#queue .key")).to_contain_text("running 1")
            expect(page.locator("#throughput .key")).to_have_text(re.compile("generated [1-9]"))
            heights = page.evaluate("[...document.querySelectorAll('#layers b')].map(b => b.offsetHeight)")
            assert heights[0] == heights[1] == heights[3] < heights[2] / 10
            assert page.locator("#layers .local").count() == 3

            page.fill("#prompt", "hello")
            page.click("#send")
            expect(page.locator("#usage")).to_contain_text("API key")
            page.fill("#key", "sesame")
            page.click("#send")
            expect(page.locator("#usage")).to_have_text(re.compile(r"\d+ tokens in .* [1-9]\d* out"))
            expect(page.locator("#reply")).not_to_be_empty()
            expect(page.locator("#model")).to_have_text(name)
        assert all(address.startswith(server.url) for address in page.addresses)
    expect(page.locator("#status")).to_have_text("no answer from the server")
