"""The one request that the engine takes."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

NO_TEXT = b"\xff"  # never in UTF-8, so llguidance starts with it the spelling of a token that no text matches


class Spellings(NamedTuple):
    """Every token's bytes, which grammars are matched against."""

    lengths: "array[int]"
    joined: bytes

    def for_matching(self, vocab_size: int) -> "Spellings":
        """Cut or padded to the model's own table, and followed by one more token, for the end of the text."""
        end = NO_TEXT + b"<end of the grammar>"
        kept = self.lengths[:vocab_size]
        padding = [0] * (vocab_size - len(kept))
        return Spellings(kept + array("I", [*padding, len(end)]), self.joined[: sum(kept)] + end)


@dataclass(frozen=True, eq=False, kw_only=True)
class ReplyGrammar:
    """A grammar that has passed its trial. The choices of one call share the object, and so one compilation."""

    source: str  # in llguidance's form
    matcher_bytes: int  # about what one matcher takes
    counts_keys: bool  # a schema in it asks for a number of properties, so no object may repeat a key
    matchers: int = 1  # how many of its choices may hold a matcher at once


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How tokens are chosen, with every default filled in."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    logprobs: int | None = None  # how many alternatives to report beside each token's own
    grammar: ReplyGrammar | None = None


@dataclass(frozen=True)
class Score:
    """The task of reading a prompt and generating nothing. With `prompt_logprobs`, each of its tokens is scored."""

    prompt_logprobs: int | None = None  # how many alternatives to report beside each token's own
    max_tokens: int = field(default=0, init=False)


@dataclass(frozen=True)
class Generate:
    """The task of continuing a prompt, which may be scored on the way."""

    max_tokens: int
    decoding: Decoding = field(default_factory=Decoding)
    seed: int = 0
    prompt_logprobs: int | None = None


Task: TypeAlias = Generate | Score


class Scope(NamedTuple):
    """All but the tokens that decides who may share work. Nothing that is cached in one scope is found in another."""

    salt: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Span:
    """A run of prompt tokens that stands for a piece of media. The three things that can set it apart are separate."""

    start: int = 0
    length: int
    digest: bytes  # of all that decides its rows, since its tokens look like any other span's
    encoder_inputs: Mapping[str, Any] | None = None  # if an encoder makes its rows, in place of the embedding table
    indivisible: bool = False  # no step and no cached prefix may end inside it
    bidirectional: bool = False  # its tokens see each other both ways, on the layers that allow it

    def __post_init__(self) -> None:
        assert self.indivisible or not self.bidirectional, "a token cannot see one that is not computed yet"

    @property
    def stop(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class Request:
    """One choice of one prompt, already checked against the model's limits."""

    id: int
    prompt: "array[int]"
    task: Task
    choice: int = field(default=0, kw_only=True)
    scope: Scope = field(default=Scope(), kw_only=True)
    spans: tuple[Span, ...] = field(default=(), kw_only=True)
    # Where later prompts are likely to part from this one.
    message_offsets: list[int] = field(default_factory=list, kw_only=True)
    log_id: str = field(default="", kw_only=True)  # what the log calls the HTTP request that it belongs to

    @property
    def decoding(self) -> Decoding:
        """The task's settings. One that generates nothing has the defaults."""
        return self.task.decoding if isinstance(self.task, Generate) else _NO_DECODING

    @property
    def largest_indivisible(self) -> int:
        """The most tokens that must be computed in one step, if any must."""
        return max((span.length for span in self.spans if span.indivisible), default=0)

    def span_split_by(self, length: int) -> Span | None:
        """The indivisible span that a cut after this many tokens would fall inside."""
        for span in self.spans:
            if span.indivisible and span.start < length < span.stop:
                return span
        return None


_NO_DECODING = Decoding()
