"""llguidance's matcher, through the C interface that its wheel exports (`llguidance.h`).

Its Python classes hold the interpreter lock while they index a vocabulary. For Gemma's that is over a second, in which
no step could run. ctypes lets go of the lock in every call.
"""

import ctypes
import weakref
from collections.abc import Iterable
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np
from llguidance import _lib
from numpy.typing import NDArray

from transom.engine.constraints.watchdog import WATCHDOG
from transom.errors import GenerationError
from transom.protocol.request import Spellings
from transom_kernels.geometry import ceil_div

# llguidance counts parser items and lexer fuel in each mask. But an item of an ambiguous grammar can cost a million
# times what another does, so each call is also held to this much of its own thread's processor time.
CALL_SECONDS = 0.3

_LIBRARY = ctypes.CDLL(_lib.__file__)


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((f"llg_{name}", _LIBRARY))


_new_tokenizer = _function("new_tokenizer", c_void_p, c_void_p, c_char_p, c_size_t)
_free_tokenizer = _function("free_tokenizer", None, c_void_p)
_set_defaults = _function("constraint_init_set_defaults", None, c_void_p, c_void_p)
_new_matcher = _function("new_matcher", c_void_p, c_void_p, c_char_p, c_char_p)
_clone_matcher = _function("clone_matcher", c_void_p, c_void_p)
_free_matcher = _function("free_matcher", None, c_void_p)
_error = _function("matcher_get_error", c_char_p, c_void_p)
_mask_into = _function("matcher_compute_mask_into", c_int32, c_void_p, c_void_p, c_size_t)
_consume = _function("matcher_consume_tokens", c_int32, c_void_p, c_void_p, c_size_t)
_rollback = _function("matcher_rollback", c_int32, c_void_p, c_size_t)
_is_accepting = _function("matcher_is_accepting", c_bool, c_void_p)
_new_canceller = _function("matcher_get_cancellation_handle", c_void_p, c_void_p)
_free_canceller = _function("free_cancellation_handle", None, c_void_p)
_cancel = _function("cancel", None, c_void_p)
_is_cancelled = _function("matcher_is_cancelled", c_bool, c_void_p)


class _TokenizerInit(ctypes.Structure):
    _fields_ = (
        ("vocab_size", c_uint32),
        ("tok_eos", c_uint32),
        ("token_lens", c_char_p),
        ("token_bytes", c_char_p),
        ("tokenizer_json", c_char_p),
        ("tokenize_assumes_string", c_bool),
        ("tokenize_fn", c_void_p),
        ("use_approximate_greedy_tokenize_fn", c_bool),
        ("tokenize_user_data", c_void_p),
        ("slices", c_void_p),
    )


class _MatcherInit(ctypes.Structure):
    _fields_ = (
        ("tokenizer", c_void_p),
        ("log_buffer_level", c_uint32),
        ("log_stderr_level", c_uint32),
        ("rest", ctypes.c_uint64 * 128),  # limits, left at their defaults; with room for later versions' fields
    )


class TokenIndex:
    """llguidance's trie of every token's bytes. The last token stands for the end of the text."""

    def __init__(self, spellings: Spellings) -> None:
        self.size = len(spellings.lengths)
        init = _TokenizerInit(
            vocab_size=self.size,
            tok_eos=self.size - 1,
            token_lens=spellings.lengths.tobytes(),
            token_bytes=spellings.joined,
            use_approximate_greedy_tokenize_fn=True,
        )
        message = ctypes.create_string_buffer(1024)
        self.handle = _new_tokenizer(ctypes.byref(init), message, len(message))
        if not self.handle:
            raise GenerationError(f"This model's tokenizer cannot be used with a grammar: {message.value.decode()}")
        weakref.finalize(self, _free_tokenizer, self.handle).atexit = False  # a thread may still be compiling


class Matcher:
    """A place in a grammar. After any error it is of no further use."""

    def __init__(self, handle: int, tokens: int) -> None:
        self.tokens = tokens  # in the vocabulary, with the one for the end of the text
        self._handle = handle
        self._canceller = _new_canceller(handle)
        weakref.finalize(self, _free_matcher, handle).atexit = False
        weakref.finalize(self, _free_canceller, self._canceller).atexit = False
        if _error(handle):
            raise self._failure()

    @classmethod
    def compile(cls, index: TokenIndex, grammar: str) -> "Matcher":
        init = _MatcherInit()
        _set_defaults(ctypes.byref(init), index.handle)
        init.log_stderr_level = 0  # its warnings quote the request
        return cls(_new_matcher(ctypes.byref(init), b"llguidance", grammar.encode()), index.size)

    def copy(self) -> "Matcher":
        return Matcher(_clone_matcher(self._handle), self.tokens)

    @property
    def accepting(self) -> bool:
        """Whether the text may end here. `consume` has worked that out already."""
        return bool(_is_accepting(self._handle))

    def mask(self, seconds: float = CALL_SECONDS) -> NDArray[np.uint32]:
        mask = np.empty(ceil_div(self.tokens, 32), np.uint32)
        self._call(seconds, _mask_into, mask.ctypes.data, mask.nbytes)
        return mask

    def consume(self, tokens: Iterable[int]) -> None:
        packed = np.fromiter(tokens, np.uint32)
        self._call(CALL_SECONDS, _consume, packed.ctypes.data, len(packed))

    def roll_back(self, tokens: int) -> None:
        self._call(CALL_SECONDS, _rollback, tokens)
        # llguidance keeps its latest mask under a key that says how deep the parser is, but not how it got there.
        # Other tokens could reach that key and be given the mask, so it is replaced by the one for this place.
        self.mask()

    def _call(self, seconds: float, function: Any, *arguments: Any) -> None:
        with WATCHDOG.limit(seconds, self._cancel):
            status = function(self._handle, *arguments)
        if status < 0:
            raise self._failure()

    def _cancel(self) -> None:
        _cancel(self._canceller)

    def _failure(self) -> GenerationError:
        if _is_cancelled(self._handle):
            cause = "one token takes more work than the limit; make it less ambiguous."
        else:
            cause = (_error(self._handle) or b"").decode(errors="replace").partition("\n")[0]
        return GenerationError(f"The grammar could not be followed: {cause[:300]}")
