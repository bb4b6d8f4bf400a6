"""The output head, and draws that stay on the device."""

import numpy as np
import torch
from torch import Tensor

from transom_kernels.cuda.draw_kernels import SEGMENT, collect, find_floor, race, survey
from transom_kernels.cuda.launch import block_for, launch
from transom_kernels.cuda.rowwise import soft_cap
from transom_kernels.geometry import ceil_div
from transom_kernels.reference.sampling import edited
from transom_kernels.sampling import Sampling
from transom_kernels.transfer import upload
from transom_kernels.weights import Head

_BLOCK = 4096  # tokens for one program


class CudaHead(Head):
    """A head whose soft cap is one kernel."""

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._matrix.linear(hidden)
        return soft_cap(logits, self._softcap) if self._softcap else logits.float()


def draw(logits: Tensor, sampling: Sampling) -> Tensor:
    rows, vocabulary = logits.shape
    scores = edited(logits, sampling) if len(sampling.edit_tokens) or len(sampling.masks) else logits
    random = sampling.temperature > 0  # filters cannot change a greedy row's token
    temperature = np.where(random, sampling.temperature.clip(1e-30, 1e30), 0)
    top_k = np.where(random & (sampling.top_k < vocabulary), sampling.top_k, 0)
    top_p = np.where(random, sampling.top_p, 1)
    min_p = np.where(random, sampling.min_p, 0)
    log_min_p = np.log(min_p, out=np.full(rows, -np.inf), where=min_p > 0)
    settings = upload(np.column_stack([temperature, top_k, top_p, log_min_p, sampling.noise_key]), logits.device)

    segments = ceil_div(vocabulary, SEGMENT.value)
    blocks = ceil_div(vocabulary, _BLOCK)
    summaries = logits.new_empty(rows, 4, segments)
    bounds = logits.new_empty(rows, 3)
    counts = logits.new_empty(rows, dtype=torch.int32)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    common = {"VOCABULARY": vocabulary, "num_warps": 8, "maxnreg": 128}  # left alone, ptxas spills to use fewer
    at_once = _BLOCK // SEGMENT.value
    launch(survey, (rows, blocks), logits, scores, settings, summaries, SEGMENTS=segments, AT_ONCE=at_once, **common)
    launch(
        find_floor,
        (rows,),
        scores,
        settings,
        summaries,
        bounds,
        counts,
        tokens,
        SEGMENTS=segments,
        BLOCK=block_for(segments),
        **common,
    )

    filtered = rows if ((top_k > 0) | (top_p < 1) | (min_p > 0)).any() else 0
    kept_scores = logits.new_empty(filtered, vocabulary)
    kept_tokens = counts.new_empty(filtered, vocabulary)
    launch(collect, (filtered, blocks), scores, bounds, counts, kept_scores, kept_tokens, BLOCK=_BLOCK, **common)
    launch(race, (filtered,), settings, bounds, counts, kept_scores, kept_tokens, tokens, **common)
    return tokens
