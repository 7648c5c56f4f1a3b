"""Tokenizers built as GPT-2's is, run by tiktoken: the same tokens, four times as fast."""

import re
from itertools import count, pairwise
from typing import Any

import numpy as np
import orjson
import tiktoken
from tokenizers import Tokenizer

_WORDS = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""  # GPT-2's
_WORD_END = re.compile(r"(?<=\S)[ \n]")  # no token spans this
_MOST_CHARS = 500_000  # a run of a million spaces overflows tiktoken's stack


def _bytes_by_letter() -> dict[int, int]:
    """A byte-level vocabulary spells each byte that is not a visible letter as one from 256 on."""
    spare = count(256)
    return {byte if chr(byte).isprintable() and byte != ord(" ") else next(spare): byte for byte in range(256)}


def _is_plain(config: dict[str, Any]) -> bool:
    model, splitter = config["model"], config["pre_tokenizer"] or {}
    return (
        (model["type"], splitter.get("type")) == ("BPE", "ByteLevel")
        and splitter["use_regex"]
        and not (splitter["add_prefix_space"] or config["normalizer"])
        and not any(model[name] for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))
        and not model["ignore_merges"]
    )


def _ranks(tokenizer: Tokenizer) -> dict[bytes, int] | None:
    """tiktoken joins any two tokens that spell a third, lowest id first. The tokenizer joins listed pairs, in their
    order. The two agree on every text if the ids follow that order, and each token is what its own letters give."""
    config, letters = orjson.loads(tokenizer.to_str()), _bytes_by_letter()
    if not _is_plain(config):
        return None
    ids, model = config["model"]["vocab"], tokenizer.model
    single, merged = list(map(chr, letters)), list(map("".join, config["model"]["merges"]))
    if not ids.keys() >= {*single, *merged} or not set("".join(merged)) <= set(single):
        return None
    if any(ids[a] >= ids[b] for a, b in pairwise(merged)) or any(len(model.tokenize(token)) > 1 for token in merged):
        return None
    return {token.translate(letters).encode("latin-1"): ids[token] for token in single + merged}


class BytePairs:
    """Each method gives None where the tokenizer itself must be asked."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        ranks = _ranks(tokenizer)
        self._encoding = ranks and tiktoken.Encoding("", pat_str=_WORDS, mergeable_ranks=ranks, special_tokens={})
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        self._added = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._reach = max(map(len, added), default=0)

    def whole(self, text: str) -> np.ndarray | None:
        if not self._encoding or len(text) > _MOST_CHARS or self._added.search(text):
            return None
        return self._encoding.encode_to_numpy(text, disallowed_special=())

    def first(self, text: str, wanted: int) -> list[int] | None:
        """The first tokens, from hardly more of the text than they cover."""
        if not self._encoding:
            return None
        tokens: list[int] = []
        start, step = 0, 5 * wanted // 2
        while len(tokens) < wanted and start < len(text):
            latest = start + min(4 * step + 200, _MOST_CHARS)
            end = _WORD_END.search(text, start + step, latest)
            if not end and latest < len(text):  # a script without spaces
                return None
            stop = end.start() if end else len(text)
            tokens += self._encoding.encode_ordinary(text[start:stop])
            start, step = stop, 8 + (wanted - len(tokens)) * stop // len(tokens)
        return None if self._added.search(text, 0, start + self._reach) else tokens[:wanted]
