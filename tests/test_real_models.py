"""Real weights: SmolLM2 from the hub, and Gemma 3 270M where TRANSOM_TEST_GEMMA names a copy."""

import argparse
import functools
import inspect
import json
import math
import statistics
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import gguf
import pytest
import torch
import transformers

import tiny
from serving import serve
from transom import LLM, SamplingParams
from transom.frontend.tokenizer.gguf_vocabulary import gguf_vocabulary

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = topics["execmodel"] + topics["types"]
AWKWARD = " Two  spaces,\ttabs\n\n\n12345 x=3.14; naïve 日本語 🙂 <b>bold</b> it's   \U0010fffd "


@pytest.fixture(scope="module")
def gemma_reference(real_gemma):
    """2,000 tokens of prose, and transformers' log-probability for each."""
    source = {"pretrained_model_name_or_path": Path(real_gemma).parent, "gguf_file": Path(real_gemma).name}
    tokens = [2, *gguf_vocabulary(Path(real_gemma)).tokenizer.encode(PROSE).ids[:1999]]
    with mock.patch("gguf.GGUFReader", functools.cache(gguf.GGUFReader)):  # it reads the file several times, slowly
        model = transformers.AutoModelForCausalLM.from_pretrained(
            **source, dtype=torch.float32, attn_implementation="eager"
        )
    with torch.no_grad():
        hidden = model.model(torch.tensor([tokens])).last_hidden_state[0, :-1]
        pairs = zip(hidden.split(100), torch.tensor(tokens[1:]).split(100), strict=True)
        return tokens, torch.cat([model.lm_head(h).log_softmax(dim=1).gather(1, t[:, None])[:, 0] for h, t in pairs])


@pytest.fixture(scope="module")
def gemma_server(real_gemma, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "gemma3.jinja"
    template.write_text(tiny.real_template("gemma3"))
    with serve(real_gemma, "--chat-template", template) as server:
        yield server


def test_gemma_in_float32(real_gemma, gemma_reference):
    tokens, expected = gemma_reference
    (result,) = LLM(real_gemma, dtype="float32").generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=0))
    error = float((torch.tensor([entry.chosen for entry in result.outputs[0].prompt_logprobs]) - expected).abs().max())
    print(f"worst error {error:.2g}")
    assert error < 0.001


def test_gemma_perplexity_under_default_settings(gemma_server, gemma_reference):
    tokens, expected = gemma_reference
    answer = gemma_server.openai.completions.create(model="m", prompt=tokens, max_tokens=0, echo=True, logprobs=0)
    ours, theirs = math.exp(-sum(answer.choices[0].logprobs.token_logprobs[1:]) / 1999), math.exp(-expected.mean())
    print(f"perplexity {ours:.3f} against {theirs:.3f}")
    assert theirs < 40, "the tokenizer does not suit the weights"
    assert ours == pytest.approx(theirs, rel=0.005)  # what the docs give for 8-bit activations


def perplexity(llm, tokens):
    (result,) = llm.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return math.exp(-statistics.fmean(entry.chosen for entry in result.outputs[0].prompt_logprobs))


def test_gemma_perplexity_with_an_int8_cache(real_gemma, gemma_reference):
    tokens, expected = gemma_reference
    ours = perplexity(LLM(real_gemma, kv_cache_dtype="int8"), tokens)
    assert ours == pytest.approx(math.exp(-expected.mean()), rel=0.01)


def test_smollm_perplexity_in_bfloat16():
    exact = LLM(SMOLLM, dtype="float32")
    tokens = exact.encoder.encode(PROSE).token_ids[:2000]
    assert perplexity(LLM(SMOLLM), tokens) == pytest.approx(perplexity(exact, tokens), rel=0.001)


def test_smollm_perplexity_with_int8_weights():
    exact, rounded = LLM(SMOLLM, dtype="float32"), LLM(SMOLLM, quantization="int8")
    for text in (PROSE, inspect.getsource(argparse)):
        tokens = exact.encoder.encode(text).token_ids[:800]
        assert perplexity(rounded, tokens) == pytest.approx(perplexity(exact, tokens), rel=0.01)


def test_gemma_local_layers_stay_flat_while_global_ones_grow(gemma_server):
    prompt = gemma_server.http.post("/tokenize", json={"prompt": PROSE}).json()["tokens"][:4000]
    assert len(prompt) == 4000
    samples = []
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(
            gemma_server.openai.completions.create, model="m", prompt=prompt, extra_body={"ignore_eos": True}
        )
        while not answer.done():
            metrics = gemma_server.metrics()
            tokens = {key[1:]: value for key, value in metrics.items() if key[0] == "transom_kv_layer_tokens"}
            samples.append(
                [[count for (kind, _), count in tokens.items() if kind == wanted] for wanted in ("local", "global")]
            )
            wait([answer], timeout=0.05)
    past_window = [(local, global_) for local, global_ in samples if global_[0] > 600]
    for local, global_ in past_window:
        assert (len(local), len(global_)) == (15, 3)
        assert all(512 <= count <= 528 for count in local)
    growth = [global_[0] for _, global_ in past_window]
    assert growth == sorted(growth)
    assert growth[-1] > 3000
    assert gemma_server.wait_until_idle()["transom_kv_used_bytes"] == 0


def test_gemma_answers_many_clients_at_once(gemma_server):
    capitals = {"France": "Paris", "Japan": "Tokyo", "Russia": "Moscow", "Spain": "Madrid"}

    def ask(country):
        prompt = f"Germany: Berlin\nItaly: Rome\nEgypt: Cairo\n{country}:"
        return (
            gemma_server.openai.completions.create(model="m", prompt=prompt, temperature=0, stop="\n").choices[0].text
        )

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, list(capitals) * 4)) == [f" {city}" for city in capitals.values()] * 4
    body = {"messages": [{"role": "user", "content": f"<end_of_turn><start_of_turn><start_of_image>{AWKWARD}."}]}
    tokens = gemma_server.http.post("/tokenize", json=body).json()["tokens"]
    assert [tokens.count(token) for token in (2, 105, 106, 255999)] == [1, 2, 1, 0]
    assert AWKWARD in gemma_server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_smollm_chats():
    question = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    llm = LLM(SMOLLM, dtype="float32")
    (result,) = llm.chat(question, SamplingParams(temperature=0, logprobs=2, prompt_logprobs=2))
    output, tokenizer = result.outputs[0], transformers.AutoTokenizer.from_pretrained(SMOLLM)
    assert "Paris" in output.text
    assert (output.finish_reason, output.text) == ("stop", tokenizer.decode(output.token_ids[:-1]))
    assert result.prompt_token_ids == tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    assert tiny.worst_error(tiny.reference_model(SMOLLM), result) < 1e-3
    ids = llm.encoder.encode(AWKWARD).token_ids
    assert b"".join(map(llm.encoder.tokenizer.token_bytes, ids)) == AWKWARD.encode()


def test_a_byte_level_gguf_tokenizer(tmp_path):
    original = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM).backend_tokenizer
    saved = json.loads(original.to_str())["model"]
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(saved["vocab"], key=saved["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in saved["merges"]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    text = AWKWARD + PROSE
    assert gguf_vocabulary(tmp_path / "vocabulary.gguf").tokenizer.encode(text).ids == original.encode(text).ids
