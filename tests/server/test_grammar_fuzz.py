"""Whatever grammar comes, no process exits, drafts change no token, and a reply that stops fits its schema.

It runs on a tiny model, or on the one that TRANSOM_FUZZ_MODEL names.
"""

import itertools
import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

import dialogues
import random_grammars
from fuzzing import generators
from serving import serve
from transom import LLM, SamplingParams
from transom.errors import GenerationError
from transom_server.api import body as bodies

PROMPT = 'the a b {"a": 1, "a": "ab"} a 1 the a b aab ' * 2  # so that n-grams have something to draft


def example(rng, llm):
    favoured = rng.sample(llm.encoder.tokenizer.encode(PROMPT + '"}]', add_bos=False)[0], 4)
    return {
        "structured_outputs": random_grammars.structured_outputs(rng),
        "logit_bias": dict.fromkeys(favoured, rng.choice([3, 8])),
        "max_tokens": 48,
        "min_tokens": rng.choice([0, 0, 10]),
        "presence_penalty": rng.choice([0, 0.5]),
        "temperature": rng.choice([0, 1]),
        "n": rng.choice([1, 2]),
        "seed": rng.randrange(1000),
    }


def check_reply(fields, choices, undrafted):
    try:
        outputs = undrafted.generate(PROMPT, SamplingParams(**fields))[0].outputs
        assert [choice["token_ids"] for choice in choices] == [output.token_ids for output in outputs], fields
    except GenerationError as error:  # the two may reach the limit on work at different tokens
        assert "more work than the limit" in str(error), fields
    if schema := fields["structured_outputs"].get("json"):
        validator = jsonschema.Draft202012Validator(
            schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
        )
        for choice in choices:
            assert choice["finish_reason"] == "length" or validator.is_valid(json.loads(choice["text"])), (
                schema,
                choice,
            )


@pytest.mark.timeout(0 if "TRANSOM_FUZZ_SECONDS" in os.environ else 300)
def test_random_grammars_and_schemas(tiny_folder):
    model = os.environ.get("TRANSOM_FUZZ_MODEL") or tiny_folder("gemma3_text")
    undrafted, statuses = LLM(model, spec_method="none", kv_cache_memory_bytes="256MiB"), Counter()
    with serve(model, "--kv-cache-memory-bytes", "256MiB") as server, ThreadPoolExecutor(6) as pool:
        processes = {
            process.pid for process in [server.engine, *server.children("transom.frontend.sandbox.supervisor")]
        }

        def ask(fields):
            return server.http.post("/v1/completions", json={"prompt": PROMPT, "return_token_ids": True} | fields)

        seeds = generators(150)
        while batch := list(itertools.islice(seeds, 12)):
            examples = [example(rng, undrafted) for rng in batch]
            for fields, response in zip(examples, list(pool.map(ask, examples)), strict=True):
                statuses[response.status_code] += 1
                if response.status_code == 200:
                    check_reply(fields, response.json()["choices"], undrafted)
                else:
                    message = response.json()["error"]["message"]
                    assert response.status_code == 400 or "grammar" in message or "repeated a key" in message, fields
        metrics = server.wait_until_idle()
        print(dict(statuses), metrics["transom_draft_tokens_total"], "drafts")
        assert statuses[200] > statuses.total() / 2 and statuses[400] > 0
        assert 0 < metrics["transom_accepted_draft_tokens_total"] < metrics["transom_draft_tokens_total"]
        assert metrics["transom_request_held_bytes"] == metrics["transom_kv_used_bytes"] == 0
        assert processes <= {child.pid for child in server.engine.parent().children()}
        assert "ERROR" not in server.log


def test_a_body_is_measured_alike_however_it_is_sliced(monkeypatch):
    def structure(value):
        if isinstance(value, dict):
            return "{" + ",".join(":" + structure(each) for each in value.values()) + "}"
        return "[" + ",".join(map(structure, value)) + "]" if isinstance(value, list) else ""

    for rng in generators(300):
        value = dialogues.random_object(rng)
        monkeypatch.setattr(bodies, "_SLICE_BYTES", rng.randint(1, 9))
        found = b"".join(marks.tobytes() for marks in bodies._structure(json.dumps(value).encode()))
        assert found.decode() == structure(value)
