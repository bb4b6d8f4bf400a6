"""Gemma 4's own drafters: a few small layers that read the target's pages and hold no cache."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from transom.description.spec import LayerSpec, ModelSpec
from transom.errors import StartupError
from transom.models.config import Config
from transom.models.decoder import Decoder, Guess
from transom.models.interface import Batch, Weights
from transom.models.layers import Linear

if TYPE_CHECKING:
    from torch import Tensor


class Gemma4Drafter:
    """A narrow Gemma 4 between two projections. Its guesses are never recorded, so its heads may use plain torch."""

    def __init__(self, decoder: Decoder, config: Config, weights: Weights, target_hidden: int) -> None:
        hidden = decoder.spec.hidden_size
        self._decoder = decoder
        self._narrow = Linear(weights, {"pre_projection": hidden}, 2 * target_hidden)
        self._widen = Linear(weights, {"post_projection": target_hidden}, hidden)
        clustered = config.flag("use_ordered_embeddings", False)
        self._best = _ClusteredHead(decoder, config, weights) if clustered else self._best_of_all

    def __call__(self, inputs: Tensor, batch: Batch) -> Guess:
        stream = self._narrow(inputs)  # [rows, 2 * target's hidden] to [rows, hidden]
        normed = self._decoder(stream, batch)
        tokens, logits = self._best(normed)  # each [rows]
        return Guess(tokens=tokens, logits=logits, hidden=self._widen(normed))

    def _best_of_all(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits, tokens = self._decoder.output.linear(hidden).max(dim=1)
        return tokens.int(), logits


class _ClusteredHead:
    """Scores only the tokens of the most promising clusters, which are to it as experts are to a layer."""

    def __init__(self, decoder: Decoder, config: Config, weights: Weights) -> None:
        vocab_size = decoder.spec.vocab_size
        hidden = decoder.spec.hidden_size
        clusters = config.count("num_centroids", 2048)
        self._chosen = config.count("centroid_intermediate_top_k", 32)
        self._cluster_size = vocab_size // clusters
        self._centroids = Linear(weights, {"masked_embedding.centroids": clusters}, hidden, exact=True)
        order = weights.tensor("masked_embedding.token_ordering", vocab_size).int().clamp(0, vocab_size - 1)
        self._table = weights.reordered(decoder.output, order, (vocab_size, hidden))
        self._tokens = order.view(clusters, -1)

    def __call__(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        clusters = self._centroids(hidden).topk(self._chosen).indices.int()  # [rows, chosen]
        scores = self._table.grouped(hidden, clusters, self._cluster_size)  # [rows * chosen, cluster size]
        logits, best = scores.view(len(hidden), -1).max(dim=1)
        candidates = self._tokens[clusters].flatten(1)  # [rows, chosen * cluster size]
        return candidates.gather(1, best[:, None])[:, 0], logits


def match_layers(spec: ModelSpec, config: Config, target: ModelSpec) -> list[LayerSpec]:
    """The drafter's layers, on the target's pages. Its window includes both ends, so it holds one key more."""
    owners = {layer.cache.name: layer for layer in target.layers if not layer.shares_cache}
    fits = (
        spec.family == target.family
        and spec.vocab_size == target.vocab_size
        and config.count("backbone_hidden_size") == target.hidden_size
        and all(_can_read(layer, owners.get(layer.cache.name)) for layer in spec.layers)
    )
    if not fits:
        raise StartupError("The drafter was made for a model of another size; choose the target's own.")
    return [
        replace(layer, kv=owners[layer.cache.name].kv, window=layer.window + 1 if layer.window else None)
        for layer in spec.layers
    ]


def _can_read(layer: LayerSpec, owner: LayerSpec | None) -> bool:
    return (
        owner is not None
        and layer.window == owner.window
        and layer.kv.heads == owner.kv.heads
        and layer.kv.key_width == owner.kv.key_width
    )
