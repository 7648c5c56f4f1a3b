"""Text, tokenised while loading. A batch is `id`, and `input_ids` and `attention_mask` of seq_len each."""

from functools import cache
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from actors.contracts import storage
from actors.contracts.manifest import Prepared
from actors.workloads.pipeline import Pipeline, Sample


@cache
def _load(location: str) -> Tokenizer:
    return Tokenizer.from_buffer(storage.read(location))


class TextPipeline(Pipeline):
    def __init__(self, tokenizer_file: str, pad_token: int, seq_len: int) -> None:
        self._file, self._pad_token, self.seq_len = tokenizer_file, pad_token, seq_len
        self._tokenizer = _load(tokenizer_file)
        self._special = self._tokenizer.num_special_tokens_to_add(False)
        added = self._tokenizer.get_added_tokens_decoder().values()
        # How far back from its end a cut can change a text's words: by splitting <|endoftext|>, or 'll.
        self._reach = max([4, *(len(token.content) for token in added)])
        self._chars = 4 * seq_len + 2 * self._reach

    def __reduce__(self) -> tuple[Any, ...]:
        return TextPipeline, (self._file, self._pad_token, self.seq_len)

    def encode(self, text: str) -> list[int]:
        """The first seq_len tokens of a text, found from as short a beginning of it as settles them."""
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
            self._chars += self._chars // 10 * (chars == self._chars and chars < 16 * self.seq_len)
            chars *= 2
        if not self._special:
            return encoding.ids[:wanted]
        encoding.truncate(wanted)
        return self._tokenizer.post_process(encoding).ids[: self.seq_len]

    def transform(self, sample: Sample) -> dict[str, Any]:
        text = sample["text"]
        tokens = self.encode(text if isinstance(text, str) else bytes(text).decode())
        input_ids = np.full(self.seq_len, self._pad_token, np.int64)
        input_ids[: len(tokens)] = tokens
        mask = np.zeros(self.seq_len, np.bool_)
        mask[: len(tokens)] = True
        return {"id": int(sample["id"]), "input_ids": input_ids, "attention_mask": mask}

    def example(self, size: int) -> Any:
        return self.collate([self.transform({"id": 0, "text": "a few words " * self.seq_len})] * size)


def pipeline(data: Prepared, seq_len: int) -> TextPipeline:
    assert data.manifest.tokenizer
    return TextPipeline(f"{data.folder}/tokenizer/tokenizer.json", data.manifest.tokenizer.end_of_text, seq_len)
