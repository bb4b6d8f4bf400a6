"""Perplexity under each setting that rounds, beside float32's on the same file, on prose and on code.

Errors of either sign cancel in a perplexity, so each cell also gives the RMS error of a token's log-probability.
"""

import argparse
import importlib
import inspect
from typing import Any

import torch
from torch import Tensor
from workloads import PROSE

from transom import LLM, SamplingParams

SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "int8 weights": {"quantization": "int8"},
    "fp8 weights": {"quantization": "fp8"},
    "int8 cache": {"kv_cache_dtype": "int8"},
    "fp8 cache": {"kv_cache_dtype": "fp8"},
}
_CODE_TOKENS = 2048
_LOGIT_ROWS = 64


def logprobs(llm: LLM, texts: list[list[int]]) -> list[Tensor]:
    """For each text, those of every token but the first."""
    results = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return [torch.tensor([entry.chosen for entry in result.outputs[0].prompt_logprobs]) for result in results]


def llama_cpp_logprobs(model: str, tokens: list[int]) -> Tensor:
    """Through llama-cpp-python, since llama-server does not score prompts."""
    llama_cpp = importlib.import_module("llama_cpp")
    llama = llama_cpp.Llama(model, n_ctx=len(tokens), logits_all=True, flash_attn=True, verbose=False)
    llama.eval(tokens)
    logits = torch.from_numpy(llama.scores[: len(tokens) - 1])
    pieces = zip(logits.split(_LOGIT_ROWS), torch.tensor(tokens[1:]).split(_LOGIT_ROWS), strict=True)
    return torch.cat([rows.log_softmax(dim=1).gather(1, chosen[:, None])[:, 0] for rows, chosen in pieces])


def print_row(name: str, scores: list[Tensor], exact: list[Tensor]) -> None:
    cells = []
    for ours, theirs in zip(scores, exact, strict=True):
        error = theirs - ours
        cells.append(f"{(-ours.mean()).exp():.3f} ({error.mean().expm1():+.2%}; {error.square().mean().sqrt():.3f})")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--settings", nargs="*", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--prose-tokens", type=int, default=8192)
    parser.add_argument("--llama-cpp", action="store_true", help="add a row for it; needs a GGUF and llama-cpp-python")
    arguments = parser.parse_args()

    llm = LLM(arguments.model, dtype="float32")
    sources = ((PROSE, arguments.prose_tokens), (inspect.getsource(argparse), _CODE_TOKENS))
    texts = [list(llm.encoder.encode(text[: 10 * length]).token_ids[:length]) for text, length in sources]
    exact = logprobs(llm, texts)
    del llm
    print(f"| Setting | Prose, {len(texts[0]):,} tokens | Code, {len(texts[1]):,} tokens |\n|---|---|---|")
    print_row("float32", exact, exact)
    for name in arguments.settings:
        print_row(name, logprobs(LLM(arguments.model, **SETTINGS[name]), texts), exact)
    if arguments.llama_cpp:
        print_row("llama.cpp", [llama_cpp_logprobs(arguments.model, tokens) for tokens in texts], exact)


if __name__ == "__main__":
    main()
