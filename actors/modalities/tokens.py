"""Tokens, packed by prepare. A batch is `id` and `input_ids`, in the stored type until it is on the device."""

from typing import Any

import numpy as np

from feedbench.actors.contracts.in_place import InPlace
from feedbench.actors.contracts.manifest import Prepared
from feedbench.actors.modalities.pipeline import Columns, Pipeline, Sample


class TokensPipeline(Pipeline):
    fields = frozenset({"id", "input_ids"})

    def __init__(self, token_type: str, seq_len: int) -> None:
        self._type, self._seq_len = np.dtype(token_type), seq_len

    def transform(self, sample: Sample) -> dict[str, Any]:
        return {"id": int(sample["id"]), "input_ids": np.asarray(sample["tokens"], self._type)}

    def arrays(self, columns: Columns) -> Columns:
        return {"id": columns["id"], "input_ids": columns["tokens"]}

    def example(self, size: int) -> Any:
        return self.collate([self.transform({"id": 0, "tokens": np.arange(self._seq_len) % 100})] * size)


class PaddedTokens(Pipeline):
    """For shards whose documents were tokenised and not packed. A batch has an `attention_mask` too."""

    fields = frozenset({"id", "input_ids", "attention_mask"})

    def __init__(self, seq_len: int) -> None:
        self._seq_len = seq_len

    def transform(self, sample: Sample) -> dict[str, Any]:
        tokens, input_ids = sample["tokens"][: self._seq_len], np.zeros(self._seq_len, np.int64)
        input_ids[: len(tokens)] = tokens
        return {
            "id": int(sample["id"]),
            "input_ids": input_ids,
            "attention_mask": np.arange(self._seq_len) < len(tokens),
        }

    def example(self, size: int) -> Any:
        return self.collate([self.transform({"id": 0, "tokens": np.arange(self._seq_len) % 100})] * size)


def pipeline(data: Prepared, seq_len: int) -> Pipeline:
    if not data.manifest.seq_len:
        return PaddedTokens(getattr(data, "padded_to", None) or seq_len)
    token_type = (
        data.token_type if isinstance(data, InPlace) else data.manifest.tokenizer and data.manifest.tokenizer.token_type
    )
    assert isinstance(token_type, str)
    return TokensPipeline(token_type, data.manifest.seq_len)
