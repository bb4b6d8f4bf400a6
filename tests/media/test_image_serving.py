"""Images over real HTTP."""

import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from tiny_vision import NO_MARKERS, data_url, file_of, photo, reference_scores, user

from serving import serve


@pytest.fixture(scope="module")
def seeing(vision_folder):
    flags = ["--dtype", "float32", "--kv-cache-memory-bytes", "16MiB", "--max-model-len", "400"]
    with serve(vision_folder("two_way"), *flags, "--allowed-media-domains", "127.0.0.1") as running:
        yield running


def asking(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return [{"role": "user", "content": parts}]


def ask(server, messages, **fields):
    return server.openai.chat.completions.create(model="m", messages=messages, max_tokens=5, **fields)


def test_two_images_match_transformers(seeing):
    messages = [user("this", photo(0), "or this", photo(1, (30, 80)), "which of the two is the brighter")]
    extra = {"return_token_ids": True, "ignore_eos": True}
    replies = [ask(seeing, messages, logprobs=True, logit_bias=NO_MARKERS, seed=1, extra_body=extra) for _ in range(2)]
    for reply in replies:
        tokens = reply.choices[0].token_ids
        prompt, expected = reference_scores("two_way", messages, tokens)
        assert (reply.prompt_token_ids, reply.usage.prompt_tokens) == (prompt, len(prompt))
        scores = [entry.logprob for entry in reply.choices[0].logprobs.content]
        assert scores == pytest.approx(expected[range(-5, 0), tokens].tolist(), abs=1e-3)
    assert replies[1].usage.prompt_tokens_details.cached_tokens >= len(prompt) - 16


def test_the_other_protocols_carry_images(seeing):
    url = data_url(photo(7))
    usage = ask(seeing, asking(url)).usage
    as_responses = [{"role": "user", "content": [{"type": "input_image", "image_url": url, "detail": "auto"}]}]
    response = seeing.openai.responses.create(model="m", input=as_responses, max_output_tokens=16)
    assert response.usage.input_tokens == usage.prompt_tokens > 60
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    as_messages = [{"role": "user", "content": [{"type": "image", "source": source}]}]
    counts = seeing.http.post("/v1/messages", json={"model": "m", "max_tokens": 1, "messages": as_messages}).json()
    assert counts["usage"]["input_tokens"] + counts["usage"]["cache_read_input_tokens"] == usage.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_bad_images_get_400(seeing, server, stream):
    good = data_url(photo(0))
    cases = [
        (seeing, [good, data_url(file_of(photo(0))[:900])], "Image 2 is truncated or damaged"),
        (seeing, [data_url(photo(0).convert("1").resize((40_000, 1)))], "too large"),
        (seeing, [f"http://localhost:{seeing.port}/health"], "--allowed-media-domains"),
        (seeing, [good] * 33, "the limit is 32"),
        (seeing, [good] * 7, "maximum context length"),
        (seeing, [None], "url"),
        (server, [good], "takes only text"),
    ]
    for running, urls, words in cases:
        with pytest.raises(openai.BadRequestError, match=words):
            ask(running, asking(*urls), stream=stream)
    assert ask(seeing, asking(good)).usage.completion_tokens > 0


def test_others_are_served_while_an_image_is_on_its_way(seeing):
    with socket.create_server(("127.0.0.1", 0)) as site, ThreadPoolExecutor(1) as pool:
        site.settimeout(30)
        waiting = pool.submit(ask, seeing, asking(f"http://127.0.0.1:{site.getsockname()[1]}/photo"))
        with site.accept()[0] as connection:
            connection.recv(65536)
            assert list(ask(seeing, [user("only words")], stream=True))[-1].choices[0].finish_reason
            assert ask(seeing, [user(photo(1))]).usage.prompt_tokens > 60
            assert not waiting.done()
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + file_of(photo(0)))
        assert waiting.result().usage.prompt_tokens > 60


def test_the_http_process_never_loads_torch(seeing):
    def has_torch(process):
        return any("libtorch" in region.path for region in process.memory_maps())

    ask(seeing, asking(data_url(photo(0))))
    assert has_torch(seeing.engine)
    assert not has_torch(psutil.Process(seeing.process.pid))
