"""How much the engine can hold, decided from the model, the options and free memory."""

import logging
from dataclasses import dataclass

from transom.cache.layout import CacheLayout
from transom.errors import StartupError
from transom.models.spec import ModelSizes, ModelSpec
from transom.options import EngineOptions
from transom.sizes import format_size

logger = logging.getLogger(__name__)

_CPU_CACHE_SHARE = 0.25
_STEP_TOKENS = {"cpu": 512, "cuda": 4096}
_LOGIT_ROW_COPIES = {"cpu": 3 * 64, "cuda": 8 * 64}  # rows of float32 logits alive at once


@dataclass(frozen=True)
class Capacity:
    layout: CacheLayout
    pages: int
    max_model_len: int
    max_sequences: int
    max_step_tokens: int

    def table(self) -> str:
        layout, lines = self.layout, self.layout.table()
        lines.append(f"{'context':>14}{'cache each':>21}{'fit at once':>13}")
        for length in [n for n in (1024, 8192, 32768) if n < self.max_model_len] + [self.max_model_len]:
            pages = layout.pages_for(length)
            lines.append(f"{length:>14,}{format_size(pages * layout.page_bytes):>21}{self.pages // pages:>13,}")
        return "\n".join(f"  {line}" for line in lines)


def step_tokens(options: EngineOptions, device: str) -> int:
    return options.max_num_batched_tokens or max(_STEP_TOKENS[device], 2 * options.max_num_seqs)


def weight_bytes(spec: ModelSizes, device: str, itemsize: int) -> int:
    head_copy = spec.table_parameters if device == "cpu" else 0
    return spec.matrix_parameters * itemsize + head_copy


def working_bytes(spec: ModelSizes, options: EngineOptions, device: str) -> int:
    """An upper estimate of a step's activations and logits."""
    widest_layer = max(layer.query_heads * layer.kv.key_width for layer in spec.layers)
    row = 3 * spec.mlp_size + 5 * spec.hidden_size + 5 * widest_layer
    return 4 * (step_tokens(options, device) * row + _LOGIT_ROW_COPIES[device] * spec.vocab_size)


def check_before_loading(spec: ModelSpec, options: EngineOptions, device: str, itemsize: int, free: int) -> None:
    if options.max_model_len and options.max_model_len > spec.trained_length:
        raise StartupError(
            f"--max-model-len {options.max_model_len} is past the {spec.trained_length} tokens that this model was "
            "trained for; lower it."
        )
    needed = weight_bytes(spec, device, itemsize) + working_bytes(spec, options, device)
    if needed > free:
        advice = (
            "use --dtype bfloat16 or a smaller model" if itemsize > 2 else "use a smaller model or free some memory"
        )
        raise StartupError(
            f"This model needs {format_size(needed)} but the {device} has {format_size(free)} free; {advice}."
        )


def plan_capacity(spec: ModelSpec, options: EngineOptions, device: str, itemsize: int, free: int) -> Capacity:
    """`free` is the memory left once the weights are loaded."""
    layout = CacheLayout(spec.layers, itemsize)
    room = max(0, free - working_bytes(spec, options, device))
    cache_bytes = options.kv_cache_memory_bytes
    if cache_bytes is None:
        cache_bytes = min(room, int(free * _CPU_CACHE_SHARE)) if device == "cpu" else room
    elif cache_bytes > room:
        raise StartupError(f"Only {format_size(room)} is left beside the model; lower --kv-cache-memory-bytes.")
    pages = cache_bytes // layout.page_bytes
    wanted = options.max_model_len or spec.trained_length
    longest = layout.longest_sequence(pages, wanted)
    if not longest:
        least = format_size(layout.pages_for(1) * layout.page_bytes)
        raise StartupError(
            f"A cache of {format_size(cache_bytes)} holds no token; set --kv-cache-memory-bytes above {least}."
        )
    if longest < wanted:
        logger.warning("The cache holds one sequence of %d tokens at most, so that is the context limit", longest)
    budget = step_tokens(options, device)
    return Capacity(layout, pages, longest, min(options.max_num_seqs, budget), budget)
