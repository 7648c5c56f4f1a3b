"""Text, tokenised while loading. A batch is `id`, and `input_ids` and `attention_mask` of seq_len each."""

from functools import cache
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.manifest import Prepared
from feedbench.actors.modalities.byte_pairs import BytePairs
from feedbench.actors.modalities.pipeline import Columns, Pipeline, Sample


@cache
def load(location: str) -> tuple[Tokenizer, BytePairs]:
    tokenizer = Tokenizer.from_buffer(storage.read(location))
    return tokenizer, BytePairs(tokenizer)


class TextPipeline(Pipeline):
    fields = frozenset({"id", "input_ids", "attention_mask"})

    def __init__(self, tokenizer_file: str, pad_token: int, seq_len: int, adds_special: bool = True) -> None:
        """A chat template has put the special tokens in already."""
        self._file, self._pad_token, self.seq_len = tokenizer_file, pad_token, seq_len
        self._tokenizer, self._byte_pairs = load(tokenizer_file)
        self._special = self._tokenizer.num_special_tokens_to_add(False) if adds_special else 0
        added = self._tokenizer.get_added_tokens_decoder().values()
        # How far back from its end a cut can change a text's words: by splitting <|endoftext|>, or 'll.
        self._reach = max([4, *(len(token.content) for token in added)])
        self._chars = 4 * seq_len + 2 * self._reach

    def __reduce__(self) -> tuple[Any, ...]:
        return TextPipeline, (self._file, self._pad_token, self.seq_len, bool(self._special))

    def encode(self, text: str) -> list[int]:
        """The first seq_len tokens of a text, found from as short a beginning of it as settles them."""
        tokens = None if self._special else self._byte_pairs.first(text, self.seq_len)
        return self._encode_with_offsets(text) if tokens is None else tokens

    def _encode_with_offsets(self, text: str) -> list[int]:
        wanted, chars = max(self.seq_len - self._special, 1), self._chars
        while True:
            encoding = self._tokenizer.encode(text[:chars], add_special_tokens=False)
            if chars >= len(text):
                break
            # Tokens never span words, so those of a word are final once the next word is out of the cut's reach.
            word = encoding.token_to_word(wanted - 1) if len(encoding) > wanted else None
            following = None if word is None else encoding.word_to_chars(word + 1)
            if following and following[0] + self._reach <= chars:
                if len(encoding) > 1.3 * wanted:
                    self._chars -= self._chars // 100
                break
            # The first guess follows the data, so that about one text in ten needs a second try.
            self._chars += self._chars // 10 if chars == self._chars and chars < 16 * self.seq_len else 0
            chars *= 2
        if not self._special:
            return encoding.ids[:wanted]
        encoding.truncate(wanted)
        return self._tokenizer.post_process(encoding).ids[: self.seq_len]

    def _fill(self, text: str | bytes, input_ids: np.ndarray, mask: np.ndarray) -> None:
        tokens = self.encode(text if isinstance(text, str) else bytes(text).decode())
        input_ids[: len(tokens)] = tokens
        mask[: len(tokens)] = True

    def _blank(self, *rows: int) -> tuple[np.ndarray, np.ndarray]:
        shape = *rows, self.seq_len
        return np.full(shape, self._pad_token, np.int64), np.zeros(shape, np.bool_)

    def transform(self, sample: Sample) -> dict[str, Any]:
        input_ids, mask = self._blank()
        self._fill(sample["text"], input_ids, mask)
        return {"id": int(sample["id"]), "input_ids": input_ids, "attention_mask": mask}

    def arrays(self, columns: Columns) -> Columns:
        input_ids, mask = self._blank(len(columns["id"]))
        for row in zip(columns["text"], input_ids, mask, strict=True):
            self._fill(*row)
        return {"id": columns["id"], "input_ids": input_ids, "attention_mask": mask}

    def example(self, size: int) -> Any:
        return self.collate([self.transform({"id": 0, "text": "a few words " * self.seq_len})] * size)


def pipeline(data: Prepared, seq_len: int) -> TextPipeline:
    assert data.manifest.tokenizer
    adds_special = data.manifest.chat_rendering != "template"
    return TextPipeline(data.tokenizer_file, data.manifest.tokenizer.end_of_text, seq_len, adds_special)
