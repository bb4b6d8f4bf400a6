"""The page, in Chromium."""

import contextlib
import itertools
import json
import re
import shutil
import signal

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

import tiny
from serving import raw_request, serve

NAME = '<img src=x onerror="alert(1)">\\'
KEY = "sésame"
AUTHORIZATION = f"Authorization: Bearer {KEY}\r\n"
PHONE = {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def keyed(slow_folder):
    flags = ["--api-key", KEY, "--served-model-name", NAME, "--max-num-batched-tokens", "64", "--spec-method", "none"]
    with serve(slow_folder, *flags, "--kv-cache-memory-bytes", "256MiB") as server:
        yield server


@pytest.fixture
def page(browser, keyed):
    page = browser.new_page()
    problems = []
    addresses = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(keyed.url)
    yield page
    page.close()
    assert not problems
    assert all(re.match(rf"http://[^/]+:{keyed.port}/", address) for address in addresses)


def give_key(page, key=KEY):
    page.fill("#key", key)
    page.press("#key", "Enter")


def send(page, text="hello"):
    page.fill("#prompt", text)
    page.press("#prompt", "Control+Enter")


def boxes(page, selector):
    return page.locator(selector).evaluate_all("nodes => nodes.map(node => node.getBoundingClientRect().toJSON())")


@contextlib.contextmanager
def stopped(pid):
    psutil.Process(pid).send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        psutil.Process(pid).send_signal(signal.SIGCONT)


def test_an_idle_server_in_words(page):
    expect(page.locator("#model")).to_have_text(NAME)
    expect(page.locator("#capacity")).to_have_text("256 MiB")
    expect(page.locator("#kinds")).to_contain_text(f"3 local layers read the last {tiny.WINDOW} tokens")
    expect(page.locator("#kinds")).to_contain_text("1 global layer reads every token")
    expect(page.get_by_role("img", name="Time to first token")).to_be_visible()
    page.get_by_text("Each layer's figures").press("Enter")
    expect(page.locator("#layer-rows tr").nth(2)).to_be_visible()
    expect(page.locator("#layer-rows tr").nth(2)).to_contain_text("global")


def test_a_long_prefill_and_the_list_of_requests(page, keyed):
    expect(page.locator("#requests-note")).to_contain_text("API key")
    give_key(page, "wrong")
    expect(page.locator("#key-note")).to_have_text("That key is wrong.")
    with raw_request(keyed, [5] * 390_000, f"{AUTHORIZATION}X-Request-Id: <b>long</b>\r\n"):
        expect(page.locator("#prompt-rate .legend")).to_have_text(re.compile("computed [1-9]"))
        expect(page.locator("#request-rows tr")).to_have_count(0)
        give_key(page)
        cells = page.locator("#request-rows tr").first.locator("td")
        expect(cells.nth(0)).to_have_text("<b>long</b>")
        expect(cells.nth(1)).to_have_text("prefill")
        expect(cells.nth(2)).to_have_text("390,000")
        expect(cells.nth(5)).to_have_text(re.compile("[KM]iB"))
        expect(page.locator("#saved")).to_have_text(re.compile(r"6\d% saved"))  # a quarter, with heads padded to 32
    expect(cells.nth(1)).to_have_text("499 client disconnected")


def test_local_bars_stop_at_the_window_while_global_ones_grow(page, keyed):
    """The readings are the server's own, with the lengths that a test cannot hold still."""
    idle = keyed.http.get("/metrics").text
    metrics = {}
    page.route("**/metrics", lambda route: route.fulfill(body=metrics.get("text", idle)))
    page.emulate_media(reduced_motion="reduce")

    def bars_at(length):
        text = re.sub(r'(layer_tokens\{kind="local".*) \S+', rf"\1 {tiny.WINDOW}", idle)
        metrics["text"] = re.sub(r'(layer_tokens\{kind="global".*) \S+', rf"\1 {length}", text)
        expect(page.locator("#layer-rows tr").nth(2).locator("td").nth(3)).to_have_text(str(length))
        return boxes(page, "#layers .bar")

    early = bars_at(40)
    late = bars_at(120)
    assert late[0] == early[0]
    assert late[2]["height"] == pytest.approx(3 * early[2]["height"], abs=1)
    assert late[0]["top"] == pytest.approx(boxes(page, "#windows .level")[0]["bottom"], abs=1)
    assert bars_at(900)[2]["top"] >= boxes(page, "#layer-plot")[0]["top"]


def test_a_reply_is_cut_with_a_reason_and_can_be_stopped(page, keyed):
    give_key(page)
    page.route(
        "**/chat/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True}),
    )
    page.fill("#limit", "7")
    send(page, "two\nlines")
    expect(page.locator("#ending")).to_contain_text("Cut at 7 tokens")
    expect(page.locator("#usage")).to_have_text(re.compile(r"\d+ tokens in .* 7 out\. Request \w{32}"))
    page.fill("#limit", "300000")
    send(page)
    expect(page.locator("#reply")).not_to_be_empty()
    expect(page.locator("#inter-token .legend")).to_have_text(re.compile(r"p50 \d.*p95 \d.*p99 \d"))
    page.click("#stop")
    expect(page.locator("#ending")).to_have_text("Stopped.")
    keyed.wait_until_idle()


def test_thoughts_and_broken_replies(page):
    deltas = [{"reasoning": "<i>Hm"}, {"reasoning": ", yes."}, {"content": "Four."}]
    stream = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    give_key(page)
    page.route("**/chat/completions", lambda route: route.fulfill(body=stream))
    send(page)
    expect(page.locator("#thoughts")).to_be_visible()
    expect(page.locator("#thoughts")).to_have_text("<i>Hm, yes.")
    expect(page.locator("#reply")).to_have_text("Four.")
    expect(page.locator("#ending")).to_contain_text("broke off")
    page.route("**/chat/completions", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    send(page)
    expect(page.locator("#ending")).to_contain_text("answered with status 502")


def test_by_a_host_name(page, keyed):
    origin = f"http://gpu-box.localhost:{keyed.port}"
    page.goto(origin)
    expect(page.locator("#status")).to_have_text("live")
    give_key(page)
    send(page)
    expect(page.locator("#ending")).to_contain_text(f"--allowed-origins {origin}")


def test_a_hung_engine_and_a_hung_server(page, keyed):
    curve = page.locator("#sequences path.series-0")
    expect(curve).to_have_attribute("d", re.compile("L"))
    with stopped(keyed.engine.pid):
        expect(page.locator("#warning")).to_contain_text("no progress")
        expect(page.locator("body")).to_have_class(re.compile("stale"))
    expect(page.locator("#status")).to_have_text("live")
    with stopped(keyed.process.pid):
        expect(page.locator("#warning")).to_contain_text("No answer from the server since")
        expect(page.locator("#sequences .legend")).to_contain_text("running –")
    expect(page.locator("#warning")).to_be_hidden()
    expect(curve).to_have_attribute("d", re.compile("M.*M.*M"))


def test_another_model_on_the_port_with_many_and_shared_layers_on_a_phone(page, keyed, tmp_path):
    """This ends the server that the others share."""
    page.set_viewport_size(PHONE)
    expect(page.locator("#key")).to_be_visible()
    assert min(box["width"] for box in boxes(page, "#prompt, #key")) > 150
    keyed.process.kill()
    expect(page.locator("#status")).to_have_text("no answer")

    kinds = [tiny.S, tiny.F] * 31
    tiny.tiny_config("gemma4_text", num_hidden_layers=62, layer_types=kinds, num_kv_shared_layers=20).save_pretrained(
        tmp_path
    )
    tiny.tiny_tokenizer(template=None).save_pretrained(tmp_path)
    with serve(
        tmp_path, "--load-format", "dummy", "--kv-cache-memory-bytes", "32MiB", "--port", str(keyed.port)
    ) as other:
        assert re.search("no chat template.*--chat-template FILE", other.log)
        expect(page.locator("#model")).to_have_text("m")
        expect(page.locator("#kinds")).to_contain_text("20 shared layers read another layer's cache")
        expect(page.locator("#key")).to_be_hidden()
        page.fill("#limit", "3")
        send(page)
        expect(page.locator("#request-rows")).to_contain_text("done")
        numbers = boxes(page, "#layers .note:visible")
        assert len(numbers) > 3
        assert all(left["right"] < right["left"] for left, right in itertools.pairwise(numbers))
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
