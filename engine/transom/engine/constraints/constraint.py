"""Holds one sequence's tokens to its grammar.

A grammar never names a stop token: wherever its text may end, all of the request's stop ids are allowed. Where the
text must end, the request is finished, whatever `min_tokens` and `ignore_eos` say.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from transom.engine.constraints.budget import GrammarBudget
from transom.engine.constraints.keys import KeyState, KeyTracker
from transom.engine.constraints.matcher import Matcher
from transom.errors import GenerationError
from transom.protocol.request import Decoding
from transom_kernels.geometry import ceil_div

Mask = NDArray[np.uint32]  # a bit for each token that is allowed


class Constraint:
    """A sequence's place in its grammar, and the masks for its next step. Only `accept` moves it."""

    def __init__(
        self, start: Matcher, first_mask: Mask, keys: KeyTracker | None, decoding: Decoding, budget: GrammarBudget
    ) -> None:
        """`start` stands at the beginning of the grammar, where it gave `first_mask`. It is only ever copied."""
        self.finished = False  # nothing more may follow
        self.masks: list[Mask] = []  # for the next token, and for the one after each draft; none until computed
        self.cost = 0.0  # of its latest mask, in seconds
        self._start = start
        self._matcher = start.copy()
        self._keys = keys
        self._key_state = KeyState()
        self._decoding = decoding
        self._budget = budget
        self._accepted: list[int] = []
        self._takes_drafts = True
        self._banned = [token for token, bias in decoding.logit_bias.items() if bias == -math.inf]
        self._set_mask(first_mask.copy())
        if self.finished:
            raise GenerationError("The grammar allows only an empty reply.")

    def compute_mask(self) -> None:
        """Fill `masks` for the next token, or find that the text must end."""
        with self._budget.spending():
            self._set_mask(self._matcher.mask())
        self.cost = self._budget.last_spent

    def accept(self, token: int) -> None:
        """Take each generated token, in order, once."""
        self.masks = []
        if token in self._decoding.stop_ids:
            self.finished = True
            return
        with self._budget.spending():
            self._matcher.consume([token])
        self._accepted.append(token)
        self._key_state = self._keys_after(self._key_state, token)
        if self._matcher.accepting and self._budget.allows_masks:  # so that this very token can end the reply
            self.compute_mask()

    def look_ahead(self, drafts: Sequence[int]) -> list[int]:
        """Return the drafts that are worth a row, and add a mask for the token after each.

        A guess never changes a reply, so a matcher that fails on one is rebuilt, and takes no more.
        """
        if not (drafts and self._takes_drafts and self._budget.allows_drafts):
            return []
        if not self.masks:
            self.compute_mask()
        del self.masks[1:]
        try:
            self._follow(drafts)
        except GenerationError:  # some Lark options, such as max_tokens, cannot be rolled back at all
            del self.masks[1:]
            self._takes_drafts = False
            with self._budget.spending():
                self._matcher = self._start.copy()
                self._matcher.consume(self._accepted)
        return list(drafts[: max(0, len(self.masks) - 1)])

    def _follow(self, drafts: Sequence[int]) -> None:
        """Drafts are checked against masks, since llguidance's own check of a run of tokens has no limit on work."""
        followed = 0
        key_state = self._key_state
        for token in drafts:
            worth_a_row = self.masks and _allows(self.masks[-1], token) and token not in self._decoding.stop_ids
            if not (worth_a_row and self._budget.allows_drafts):
                break
            with self._budget.spending():
                self._matcher.consume([token])
                followed += 1
                key_state = self._keys_after(key_state, token)
                mask = self._finished_mask(self._matcher.mask(), key_state, len(self._accepted) + followed)
            if mask is None:
                break
            self.masks.append(mask)
        if followed:
            with self._budget.spending():
                self._matcher.roll_back(followed)

    def _keys_after(self, state: KeyState, token: int) -> KeyState:
        return self._keys.after(state, token) if self._keys else state

    def _set_mask(self, from_matcher: Mask) -> None:
        mask = self._finished_mask(from_matcher, self._key_state, len(self._accepted))
        self.finished = mask is None
        self.masks = [] if mask is None else [mask]

    def _finished_mask(self, mask: Mask, key_state: KeyState, generated: int) -> Mask | None:
        """From the matcher's mask to the request's, in place. None where the text must end.

        What the sampler will rule out is ruled out here too, so that it is never left with nothing to choose.
        """
        end_of_text = self._matcher.tokens - 1
        may_end = _allows(mask, end_of_text)
        _forbid(mask, [end_of_text, *self._banned])
        if self._keys:
            _forbid(mask, self._keys.repeating(key_state))
        stops_are_held = generated < self._decoding.min_tokens
        if stops_are_held:
            _forbid(mask, self._decoding.stop_ids)
        if not mask.any():
            if may_end and self._matcher.accepting:
                return None
            raise GenerationError("The grammar needs text that this model's tokens, or this request's, cannot spell.")
        if may_end and not stops_are_held:
            for token in self._decoding.stop_ids:
                mask[token // 32] |= 1 << token % 32
        return mask[: ceil_div(end_of_text, 32)]


def _allows(mask: Mask, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


def _forbid(mask: Mask, tokens: Iterable[int]) -> None:
    for token in tokens:
        mask[token // 32] &= 0xFFFFFFFF ^ 1 << token % 32
