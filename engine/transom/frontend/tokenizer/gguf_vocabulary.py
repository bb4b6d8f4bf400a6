"""Rebuilds a tokenizer from GGUF metadata."""

from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from transom.errors import StartupError
from transom.frontend.tokenizer.vocabulary import Vocabulary
from transom.loading.gguf.file import GgufFile
from transom.models.config import Config
from transom.models.registry import gguf_dialect

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPLITTERS = ("llama3", "llama-v3", "llama-bpe")
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def gguf_vocabulary(path: Path) -> Vocabulary | None:
    metadata = GgufFile(path).metadata
    saved = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if "tokens" not in saved:
        return None
    pieces = saved["tokens"]
    kinds = saved.get("token_type") or [TokenType.NORMAL] * len(pieces)
    named = {
        name: pieces[saved[f"{key}_token_id"]] for name, key in _NAMED_TOKENS.items() if f"{key}_token_id" in saved
    }
    dialect = gguf_dialect(metadata["general.architecture"])
    tokenizer_type = saved.get("model")  # llama.cpp names each type after the first model that had it
    # Ollama labels merges with byte fallback as either of the other types. Its scores are then filler.
    if dialect.vocabulary_may_be_mislabelled and saved.get("merges") and {"▁", "<0x0A>"} <= set(pieces):
        tokenizer_type = "gemma4"
    match tokenizer_type:
        case "gemma4":
            tokenizer = _byte_fallback(pieces, _saved_merges(saved), named.get("unk_token"), space_prefix=False)
        case "llama":
            if dialect.vocabulary_may_be_mislabelled:
                kinds = _with_whole_pieces(kinds, Config(saved).get("scores"))
            space_prefix = saved.get("add_space_prefix", dialect.adds_space_prefix)
            tokenizer = _byte_fallback(pieces, _scored_merges(saved, kinds), named.get("unk_token"), space_prefix)
        case "gpt2":
            tokenizer = _byte_level(saved)
        case other:
            raise StartupError(f"{path} has a tokenizer of type {other!r}, which is not supported; use safetensors.")
    special = (TokenType.CONTROL, TokenType.UNKNOWN)
    tokenizer.add_tokens(
        [
            AddedToken(piece, special=kind in special, normalized=set(piece) == {"▁"})
            for piece, kind in zip(pieces, kinds, strict=True)
            if kind in special or kind == TokenType.USER_DEFINED
        ]
    )
    adds_bos = saved.get("add_bos_token", saved["model"] == "llama" or saved.get("pre") in _LLAMA3_SPLITTERS)
    return Vocabulary(tokenizer, named, adds_bos, metadata.get("tokenizer.chat_template"))


def _ids(pieces: list[str]) -> dict[str, int]:
    return {piece: token for token, piece in enumerate(pieces)}


def _with_whole_pieces(kinds: list[int], scores: list[float]) -> list[int]:
    """Ollama calls pieces that are matched whole, such as `<table>`, ordinary. Merged ones score -0.0 and less."""
    if not any(score < 0 for score in scores):
        return kinds
    return [
        TokenType.USER_DEFINED if kind == TokenType.NORMAL and repr(score) == "0.0" else kind
        for kind, score in zip(kinds, scores, strict=True)
    ]


def _saved_merges(saved: dict[str, Any]) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in Config(saved).get("merges")]


def _scored_merges(saved: dict[str, Any], kinds: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair that makes the best-scored piece; as merges, that is every split, best first."""
    pieces = saved["tokens"]
    scores = Config(saved).get("scores")
    ids = _ids(pieces)
    ordinary = sorted((t for t, kind in enumerate(kinds) if kind == TokenType.NORMAL), key=lambda t: -scores[t])
    return [
        (piece[:cut], piece[cut:])
        for piece in map(pieces.__getitem__, ordinary)
        for cut in range(1, len(piece))
        if piece[cut:] in ids and piece[:cut] in ids
    ]


def _byte_fallback(
    pieces: list[str], merges: list[tuple[str, str]], unknown: str | None, space_prefix: bool
) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(_ids(pieces), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if space_prefix:
        encoding.append(normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _byte_level(saved: dict[str, Any]) -> Tokenizer:
    splitter = saved.get("pre")
    llama3 = splitter in _LLAMA3_SPLITTERS
    if llama3:
        steps: list[Any] = [pre_tokenizers.Split(Regex(_LLAMA3_WORDS), "isolated")]
    elif splitter in ("smollm", "gpt-2"):
        steps = [pre_tokenizers.Digits(individual_digits=True)] if splitter == "smollm" else []
    else:
        raise StartupError(f"This GGUF's pre-tokenizer, {splitter!r}, is not supported; use the model's safetensors.")
    tokenizer = Tokenizer(models.BPE(_ids(saved["tokens"]), _saved_merges(saved), ignore_merges=llama3))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not llama3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
