"""Gemma 4's own drafters: a few small blocks that read the target's pages and hold no cache."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from transom.description.shard import Shard
from transom.description.spec import LayerSpec, ModelSpec
from transom.engine.speculation.tuning import HitRates, worthwhile
from transom.errors import StartupError
from transom.loading.checkpoint import open_drafter
from transom.loading.sources import open_source
from transom.loading.weights import Weights
from transom.models.config import Config
from transom.models.layers import Linear
from transom.models.registry import FAMILIES
from transom.options import EngineOptions
from transom.runner.batch import BatchBuilder
from transom.runner.inputs import StepInputs, page_tables
from transom.runner.model import Model
from transom.scheduling.sequence import SequenceState
from transom_kernels.weights import Matrix

_PRIOR = 0.7
_DOUBT = 0.99  # a drafter that is never run is never seen to improve, so its record fades


class MtpDrafter:
    longest = 6

    def __init__(self, target: Model, name: str, options: EngineOptions) -> None:
        checkpoint = open_drafter(name)
        config, spec, self._target = Config(checkpoint.config), checkpoint.spec, target
        self._layers = _matched_layers(spec, config, target.spec)
        source = None if options.load_format == "dummy" else open_source(checkpoint)
        weights = Weights(source, spec, target.backend, Shard(), options.quantization)
        weights.key_gains = target.weights.key_gains
        self._decoder, wide = FAMILIES[spec.family].build(spec, weights), target.spec.hidden_size
        self._narrow = Linear(weights, {"pre_projection": spec.hidden_size}, 2 * wide)
        self._widen = Linear(weights, {"post_projection": wide}, spec.hidden_size)
        clustered = config.flag("use_ordered_embeddings", False)
        self._head = (_ClusteredHead if clustered else _WholeHead)(self._decoder.output, spec, config, weights)
        weights.finish()
        self.nbytes = weights.nbytes + self._head.nbytes
        self._batches: BatchBuilder | None = None  # the target has no pages yet
        self._states: WeakKeyDictionary[SequenceState, tuple[Tensor, HitRates]] = WeakKeyDictionary()
        self._drafts: dict[SequenceState, list[int]] = {}

    def propose(self, limits: dict[SequenceState, int], threshold: float) -> dict[SequenceState, list[int]]:
        lengths = {}
        for sequence in filter(self._states.__contains__, limits):
            chances = self._states[sequence][1]
            chances.fade(0, _DOUBT)
            if length := worthwhile([chances[0]] * limits[sequence], threshold):
                lengths[sequence] = length
        self._drafts = {}
        if lengths:
            runs = torch.stack([tokens for tokens, _ in self.run(list(lengths), max(lengths.values()))], dim=1).tolist()
            self._drafts = {sequence: run[:n] for (sequence, n), run in zip(lengths.items(), runs, strict=True)}
        return self._drafts

    def observe(self, sequence: SequenceState, tokens: Sequence[int], hidden: Tensor) -> None:
        chances = self._states[sequence][1] if sequence in self._states else HitRates([_PRIOR])
        for draft, token in zip(self._drafts.pop(sequence, ()), tokens, strict=False):
            chances.observe(0, draft == token)
        self._states[sequence] = hidden.clone(), chances

    @torch.inference_mode()
    def run(self, sequences: list[SequenceState], steps: int) -> list[tuple[Tensor, Tensor]]:
        """Each step's best tokens and their logits. All steps stand at the newest token, which is not yet cached."""
        target = self._target
        pages = [target.last_owners[layer.cache.name] for layer in self._layers]
        self._batches = self._batches or BatchBuilder(self._layers, pages, target.backend)
        newest, position = np.array([(s.tokens[-1], s.computed) for s in sequences], np.int32).T
        owner, ones, seen = np.arange(len(sequences), dtype=np.int32), [1] * len(sequences), position - 1
        inputs = StepInputs(
            tokens=newest,
            sequence=owner,
            position=position,
            newest=seen,
            span_end=seen,
            tables=page_tables(sequences),
            run_lengths=ones,
            output_counts=ones,
            replayable=True,
        )
        batch = self._batches.batch(self._batches.upload(inputs))
        tokens, hidden, results = batch.tokens, torch.stack([self._states[s][0] for s in sequences]), []
        for _ in range(steps):
            normed = self._decoder(self._narrow(torch.cat([target.decoder.embed(tokens), hidden], dim=1)), batch)
            results.append(self._head(normed))
            tokens, hidden = results[-1][0], self._widen(normed)
        return results


def _matched_layers(spec: ModelSpec, config: Config, target: ModelSpec) -> list[LayerSpec]:
    """The drafter's layers, on the target's pages. Its window includes both ends, so it holds one key more."""
    if "assistant" not in str(config.values.get("model_type")):
        raise StartupError("--spec-model must be a Gemma 4 drafter, of type gemma4_assistant; choose the target's own.")
    theirs = {layer.cache.name: (layer.window, layer.kv) for layer in target.layers if not layer.shares_cache}
    layers = []
    for layer in spec.layers:
        window, kv = theirs.get(layer.cache.name, (None, layer.kv))
        sizes = (target.family, target.hidden_size, target.vocab_size, window, kv.heads, kv.key_width)
        own = (spec.family, config.count("backbone_hidden_size"), spec.vocab_size, layer.window)
        if sizes != (*own, layer.kv.heads, layer.kv.key_width) or layer.cache.name not in theirs:
            raise StartupError("The drafter was made for a model of another size; choose the target's own.")
        layers.append(replace(layer, kv=kv, window=window and window + 1))
    return layers


class _WholeHead:
    nbytes = 0

    def __init__(self, table: Matrix, spec: ModelSpec, config: Config, weights: Weights) -> None:
        self._table = table

    def __call__(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits, tokens = self._table.linear(hidden).max(dim=1)
        return tokens.int(), logits


class _ClusteredHead:
    """Scores only the tokens of the most promising clusters, which are to it as experts are to a layer."""

    def __init__(self, table: Matrix, spec: ModelSpec, config: Config, weights: Weights) -> None:
        clusters, backend = config.count("num_centroids", 2048), weights.backend
        self._chosen, self._size = config.count("centroid_intermediate_top_k", 32), spec.vocab_size // clusters
        self._centroids = Linear(weights, {"masked_embedding.centroids": clusters}, spec.hidden_size, exact=True)
        order = weights.tensor("masked_embedding.token_ordering", spec.vocab_size).int().clamp(0, spec.vocab_size - 1)
        self._table = backend.matrix(spec.vocab_size, spec.hidden_size, map(table.rows, order.split(4096)))
        self._tokens, self.nbytes = order.view(clusters, -1), self._table.nbytes

    def __call__(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        clusters = self._centroids(hidden).topk(self._chosen).indices.int()
        logits, best = self._table.grouped(hidden, clusters, self._size).view(len(hidden), -1).max(dim=1)
        return self._tokens[clusters].flatten(1).gather(1, best[:, None])[:, 0], logits
