"""How much grammar work the step loop does, for all requests together."""

import contextlib
import time
from collections.abc import Iterator

_SECONDS_A_STEP = 0.1


class GrammarBudget:
    """Counts the step loop's own processor time. What a step overspends, the next ones go without."""

    def __init__(self) -> None:
        self._left = _SECONDS_A_STEP
        self.last_spent = 0.0

    @property
    def allows_masks(self) -> bool:
        return self._left > 0

    @property
    def allows_drafts(self) -> bool:
        """Drafts are checked first, and must leave enough for the masks that every step needs."""
        return self._left > _SECONDS_A_STEP / 2

    def begin_step(self) -> None:
        self._left = min(_SECONDS_A_STEP, self._left + _SECONDS_A_STEP)

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        started = time.thread_time()
        try:
            yield
        finally:
            self.last_spent = time.thread_time() - started
            self._left -= self.last_spent
