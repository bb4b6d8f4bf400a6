"""A batch's throughput under a JSON schema, as a share of its throughput with none."""

import argparse
import statistics
import time
from typing import Any

from transom import LLM, SamplingParams

_FIELDS = {
    "name": {"type": "string"},
    "about": {"type": "string", "maxLength": 80},
    "founded": {"type": "integer", "minimum": 0},
    "kind": {"enum": ["fishing", "cargo", "naval"]},
    "tidal": {"type": "boolean"},
}
_RECORD = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_SCHEMA = {"type": "array", "items": _RECORD, "minItems": 1000}  # too long to finish, so every reply is of one length


def _tokens_per_second(llm: LLM, streams: int, tokens: int, seed: int, structured: dict[str, Any] | None) -> float:
    prompts = [f"{seed}.{stream}: some ports, as JSON:\n" for stream in range(streams)]
    params = SamplingParams(
        max_tokens=tokens,
        ignore_eos=True,
        temperature=1,
        top_k=64,
        top_p=0.95,
        seed=seed,
        structured_outputs=structured,
    )
    started = time.perf_counter()
    results = llm.generate(prompts, params)
    return sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    llm = LLM(args.model, enable_prefix_caching=False, spec_method="none")  # drafts would favour the repetitive side
    kinds = (None, {"json": _SCHEMA})
    shares = []
    for kind in kinds:  # compiles the kernels, and indexes the vocabulary
        _tokens_per_second(llm, args.streams, 4, 0, kind)
    for seed in range(args.rounds):
        free, held = (_tokens_per_second(llm, args.streams, args.tokens, seed, kind) for kind in kinds)
        shares.append(held / free)
        print(f"unconstrained {free:.0f} tokens/s, constrained {held:.0f} tokens/s: {shares[-1]:.1%}")
    print(f"median {statistics.median(shares):.1%}")


if __name__ == "__main__":
    main()
