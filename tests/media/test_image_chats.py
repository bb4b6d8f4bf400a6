"""Chats with images against transformers in float32 with eager attention."""

import pytest
import tiny_vision
from tiny_vision import KINDS, NO_MARKERS, photo, reference_scores, user

from transom import SamplingParams
from transom.errors import GenerationError, RequestError
from transom.runner.encoders.tower import Tower

TOLERANCE = 1e-3


def chat(first=0, second=1, question="and how do the two differ"):
    return [
        user("look at this one", photo(first), "what is in it"),
        {"role": "assistant", "content": "patches of colour on a plain ground"},
        user(photo(second, (30, 80)), question),
    ]


def scored(max_tokens=4, **more):
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=1, logprobs=3, logit_bias=NO_MARKERS, **more)


def worst_error(kind, messages, result, **options):
    errors = []
    for output in result.outputs:
        prompt, expected = reference_scores(kind, messages, output.token_ids, **options)
        assert result.prompt_token_ids == prompt
        scores = output.prompt_logprobs + output.logprobs
        rows = zip(expected[-len(scores) :], (prompt + output.token_ids)[-len(scores) :], scores, strict=True)
        errors += [
            abs(logprob - float(row[token]))
            for row, actual, entry in rows
            for token, logprob in [(actual, entry.chosen), *entry.top]
        ]
    return max(errors)


def spans(kind, result):
    """Where each image's soft tokens start and stop."""
    soft = [token == tiny_vision.config(kind).image_token_id for token in result.prompt_token_ids]
    edges = [index for index in range(1, len(soft)) if soft[index] != soft[index - 1]]
    return list(zip(edges[::2], edges[1::2], strict=True))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("backend", "chunk"), [("reference", 512), ("cpu", 7)])
def test_two_images_in_a_chat(load, vision_folder, kind, backend, chunk):
    llm = load(vision_folder(kind), backend, max_num_batched_tokens=chunk)
    chats = [chat(), chat(2, 3), [user(photo(1), photo(0))]]
    results = llm.chat(chats, [scored(25, prompt_logprobs=3), scored(), scored(prompt_logprobs=3)])
    for messages, result in zip(chats, results, strict=True):
        assert worst_error(kind, messages, result) < TOLERANCE
    if kind != "causal":  # the comparison can tell
        assert worst_error(kind, chats[0], results[0], two_way=False) > 20 * TOLERANCE


@pytest.mark.parametrize("kind", KINDS)
def test_a_prefix_is_reused_only_as_far_as_its_images_are_the_same(load, vision_folder, kind):
    llm = load(vision_folder(kind), max_num_batched_tokens=24)
    (cold,) = llm.chat(chat(), scored())
    (first, first_end), (second, second_end) = spans(kind, cold)
    cases = [
        (chat(), len(cold.prompt_token_ids) - 16, len(cold.prompt_token_ids)),
        (chat(question="and how do the three look to you"), second_end, len(cold.prompt_token_ids)),
        (chat(question="x"), second - 16, second_end + 1),  # the last whole block may end inside the image
        (chat(0, 2), first_end, second),
        (chat(2, 1), 0, first),
    ]
    for messages, least, most in cases:
        (result,) = llm.chat(messages, scored())
        assert worst_error(kind, messages, result) < TOLERANCE
        assert least <= result.cached_tokens <= most


@pytest.mark.parametrize("kind", KINDS)
def test_wherever_an_image_lies_in_its_blocks(load, vision_folder, kind):
    llm = load(vision_folder(kind), max_num_batched_tokens=20)
    for lead in range(0, 16, 5):
        chats = [[user("x" * lead, photo(seed), ending)] for seed, ending in [(0, "a"), (0, "b"), (1, "a")]]
        for messages, result in zip(chats, llm.chat(chats, scored(2)), strict=True):
            assert worst_error(kind, messages, result) < TOLERANCE


def test_a_match_that_ends_inside_a_page_and_at_an_image(load, vision_folder):
    """The page is copied in a step that has no room for the image, and so computes nothing."""
    llm = load(vision_folder("two_way"), max_num_batched_tokens=8)
    (start, _), *_ = spans("two_way", llm.chat([user("x", photo(0))], scored(1))[0])
    lead = "x" * (1 + -start % 32 + 16)
    assert llm.engine.info.capacity.layout.groups["global"].page_tokens % 32 == 0
    _, again = (llm.chat([user(lead, photo(seed))], scored(2))[0] for seed in (0, 1))
    assert again.cached_tokens == spans("two_way", again)[0][0]
    assert worst_error("two_way", [user(lead, photo(1))], again) < TOLERANCE


def test_two_ranks(load, vision_folder):
    (result,) = load(vision_folder("two_way"), tensor_parallel_size=2).chat(chat(), scored())
    assert worst_error("two_way", chat(), result) < TOLERANCE


@pytest.mark.parametrize("kind", KINDS)
def test_preemption(load, vision_folder, kind):
    layout, length = load(vision_folder(kind)).engine.info.capacity.layout, len(reference_scores(kind, chat(), [])[0])
    llm = load(
        vision_folder(kind),
        kv_cache_memory_bytes=layout.page_bytes * 2 * layout.pages_for(length, 70),  # for two prompts, but no replies
        max_num_batched_tokens=16,
        enable_prefix_caching=kind != "gemma3",  # without it, the images are computed again
    )
    chats = [chat(seed, seed + 1) for seed in range(2)]
    for messages, result in zip(chats, llm.chat(chats, scored(300)), strict=True):
        assert worst_error(kind, messages, result) < TOLERANCE
    assert llm.engine.stats().preemptions > 0


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}), ("two_way", {"max_soft_tokens": 140})],
)
def test_processor_settings_and_several_choices(load, vision_folder, kind, settings):
    llm = load(vision_folder(kind), mm_processor_kwargs=settings, max_num_batched_tokens=32)
    (result,) = llm.chat(chat(), scored(n=3))
    assert worst_error(kind, chat(), result, **settings) < TOLERANCE


@pytest.mark.parametrize("kind", ["gemma3", "causal"])
def test_image_markers_in_text_stay_text(load, vision_folder, kind):
    llm, tokenizer = load(vision_folder(kind)), tiny_vision.tokenizer(kind)
    markers = tokenizer.boi_token + tokenizer.image_token + tokenizer.eoi_token
    halves = [part for token in (tokenizer.boi_token, tokenizer.image_token) for part in (token[:4], token[4:])]
    plain, typed = llm.chat([[user(photo(0))], [user(markers, photo(0), markers, *halves)]], scored())
    for token in (tokenizer.boi_token_id, tokenizer.image_token_id, tokenizer.eoi_token_id):
        assert typed.prompt_token_ids.count(token) == plain.prompt_token_ids.count(token)
    assert tokenizer.decode(typed.prompt_token_ids).count(markers) == 2


def test_a_stream_runs_on_while_the_tower_works(load, vision_folder, monkeypatch):
    llm, work_on, tokens_so_far, tokens = load(vision_folder("gemma3")), Tower.work_on, [], []

    def a_little(tower, image, scope, seconds):
        tokens_so_far.append(len(tokens))
        return work_on(tower, image, scope, 0)

    def step(step=llm.engine.step):
        tokens.extend(events := step())
        return events

    monkeypatch.setattr(Tower, "work_on", a_little)
    monkeypatch.setattr(llm.engine, "step", step)
    chats = [chat(), [user("only words")], chat(2, 3)]
    results = llm.chat(chats, [scored(1), scored(200), scored(1)])
    assert tokens_so_far[20] >= 10  # still in the first image
    assert max(worst_error("gemma3", chats[index], results[index]) for index in (0, 2)) < TOLERANCE


def test_the_engine_outlives_a_failed_image(load, vision_folder, monkeypatch):
    llm = load(vision_folder("gemma3"))
    with monkeypatch.context() as patch:
        patch.setattr(Tower, "_encode", lambda *_: 1 / 0)
        with pytest.raises(GenerationError, match="vision tower failed"):
            llm.chat(chat(), scored())
    assert worst_error("gemma3", chat(), llm.chat(chat(), scored())[0]) < TOLERANCE


def test_language_model_only(load, vision_folder):
    llm = load(vision_folder("two_way"), language_model_only=True)
    with pytest.raises(RequestError, match="--language-model-only"):
        llm.chat(chat(), scored())
    assert len(llm.chat([user("only words")], scored())[0].outputs[0].token_ids) == 4
