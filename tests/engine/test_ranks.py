"""Tensor parallelism, over gloo."""

import psutil
import pytest

import tiny
from serving import raw_request, serve, wait_for
from tiny import random_prompt, reference_model, worst_error
from transom import SamplingParams
from transom.description.shard import Shard
from transom.errors import StartupError


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "gemma4_experts", "gemma3n_text", "gpt_oss"])
def test_two_ranks_equal_one(load, tiny_folder, family):
    """Dense, shared-KV, K=V with one KV head for both ranks, and expert models."""
    prompts = [random_prompt(90), random_prompt(90)[:70], random_prompt(4)]
    params = [
        SamplingParams(max_tokens=8, seed=0, ignore_eos=True, logprobs=3, prompt_logprobs=n) for n in (3, None, 3)
    ]
    one, two = (load(tiny_folder(family), tensor_parallel_size=n, max_num_batched_tokens=32) for n in (1, 2))
    assert two.engine.loaded.model.weights.nbytes < 0.7 * one.engine.loaded.model.weights.nbytes
    assert (
        two.engine.info.capacity.layout.groups["local"].token_bytes * 2
        == one.engine.info.capacity.layout.groups["local"].token_bytes
    )
    for ours, theirs in zip(two.generate(prompts, params), one.generate(prompts, params), strict=True):
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
        assert worst_error(reference_model(tiny_folder(family)), ours) < 1e-3


def test_a_dead_rank_fails_the_server(slow_folder):
    with serve(slow_folder, "--tensor-parallel-size", "2") as server, raw_request(server) as connection:
        wait_for(lambda: server.metrics()["transom_generated_tokens_total"] > 3)
        (rank,) = server.engine.children()
        rank.kill()
        assert b"503" in connection.recv(4096).partition(b"\r\n")[0]
        assert wait_for(server.process.poll)
        assert not psutil.pid_exists(server.engine.pid)


def test_heads_that_cannot_be_split_are_refused(load, tiny_folder):
    with pytest.raises(StartupError, match="4 attention heads on 2 KV heads cannot be split 3 ways"):
        load(tiny_folder("llama"), tensor_parallel_size=3)


@pytest.mark.parametrize(("size", "ranks"), [(21504, 8), (704, 2), (2880, 4), (tiny.VOCAB, 2)])
def test_spans_cover_a_width_once(size, ranks):
    shards = [Shard(rank, ranks) for rank in range(ranks)]
    assert [column for shard in shards for column in shard.part(size, shard.unit_for(size))] == list(range(size))
