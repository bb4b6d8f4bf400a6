"""Drafts from a small model that was trained beside the target, and reads its cache (multi-token prediction)."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from transom.description.shard import Shard
from transom.engine.speculation.tuning import HitRates, worthwhile
from transom.loading.checkpoint import open_drafter
from transom.loading.loader import WeightLoader
from transom.loading.sources import open_source
from transom.models.config import Config
from transom.models.decoder import Guess
from transom.models.interface import Batch
from transom.models.registry import drafter_support
from transom.options import EngineOptions
from transom.runner.batch import BatchBuilder
from transom.runner.inputs import StepInputs, page_tables
from transom.runner.model import Model
from transom.scheduling.sequence import SequenceState

_PRIOR = 0.7
_DOUBT = 0.99  # a drafter that is never run is never seen to improve, so its record fades


class _Record(NamedTuple):
    """What is kept of one sequence."""

    hidden: Tensor  # the target's final state, from which its newest token came
    hit_rates: HitRates


class MtpDrafter:
    """Runs the target's own draft model. It changes only its record of each sequence, and never the cache."""

    longest = 6

    def __init__(self, target: Model, name: str, options: EngineOptions) -> None:
        checkpoint = open_drafter(name)
        config = Config(checkpoint.config)
        support = drafter_support(checkpoint.config)
        self._target = target
        self._layers = support.match_layers(checkpoint.spec, config, target.spec)
        self._batches = BatchBuilder(self._layers, target.backend)
        source = None if options.load_format == "dummy" else open_source(checkpoint)
        weights = WeightLoader(source, checkpoint.spec, target.backend, Shard(), options.quantization)
        self._model = support.build(checkpoint.spec, config, weights, target.decoder)
        weights.finish()
        self.nbytes = weights.nbytes
        self._records: WeakKeyDictionary[SequenceState, _Record] = WeakKeyDictionary()
        self._drafts: dict[SequenceState, list[int]] = {}

    def propose(self, limits: dict[SequenceState, int], threshold: float) -> dict[SequenceState, list[int]]:
        lengths = {}
        for sequence, limit in limits.items():
            if record := self._records.get(sequence):
                record.hit_rates.fade(0, _DOUBT)
                if length := worthwhile([record.hit_rates[0]] * limit, threshold):
                    lengths[sequence] = length
        self._drafts = {}
        if lengths:
            guesses = self.run(list(lengths), max(lengths.values()))
            runs = torch.stack([guess.tokens for guess in guesses], dim=1).tolist()  # [sequences, steps]
            for (sequence, length), run in zip(lengths.items(), runs, strict=True):
                self._drafts[sequence] = run[:length]
        return self._drafts

    def observe(self, sequence: SequenceState, tokens: Sequence[int], hidden: Tensor) -> None:
        record = self._records.get(sequence)
        hit_rates = record.hit_rates if record else HitRates([_PRIOR])
        for draft, token in zip(self._drafts.pop(sequence, ()), tokens, strict=False):
            hit_rates.observe(0, draft == token)
        self._records[sequence] = _Record(hidden.clone(), hit_rates)

    @torch.inference_mode()
    def run(self, sequences: list[SequenceState], steps: int) -> list[Guess]:
        """A guess for each step, each made from the one before."""
        batch = self._batch(sequences)
        tokens = batch.tokens
        hidden = torch.stack([self._records[sequence].hidden for sequence in sequences])
        guesses = []
        for _ in range(steps):
            embeddings = self._target.decoder.embed(tokens)
            guess = self._model(torch.cat([embeddings, hidden], dim=1), batch)
            guesses.append(guess)
            tokens = guess.tokens
            hidden = guess.hidden
        return guesses

    def _batch(self, sequences: list[SequenceState]) -> Batch:
        """One row for each sequence. Every step stands at its newest token, which is not yet cached."""
        position = np.array([sequence.computed for sequence in sequences], np.int32)
        one_row_each = [1] * len(sequences)
        inputs = StepInputs(
            tokens=np.array([sequence.tokens[-1] for sequence in sequences], np.int32),
            sequence=np.arange(len(sequences), dtype=np.int32),
            position=position,
            newest=position - 1,
            span_end=position - 1,
            tables=page_tables(sequences),
            run_lengths=one_row_each,
            output_counts=one_row_each,
            replayable=True,
        )
        pages = [self._target.cache.pages[layer.cache.name] for layer in self._layers]
        return self._batches.batch(self._batches.upload(inputs), pages)
