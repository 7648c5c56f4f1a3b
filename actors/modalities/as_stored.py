"""From a sample in a user's own shards, under its own names and types, to the fields that a transform takes."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedbench.actors.contracts.in_place import InPlace
from feedbench.actors.contracts.modality import FIELDS
from feedbench.actors.modalities.chat import Chat
from feedbench.actors.modalities.pipeline import Columns, IdsOnly, Pipeline, Sample, UserPipeline, Wrapping, rows_of
from feedbench.actors.modalities.values import ABSENT, dig, is_chat, unwrapped_image

_UNLISTED_CLASSES = 1 << 20


class AsStored(Wrapping):
    """The built-in loaders put a sample's place in `id`. A user's loader knows none, and its batches get none."""

    def __init__(self, inner: Pipeline, data: InPlace, is_numbered: bool) -> None:
        self.inner, self._is_numbered = inner, is_numbered
        self._seq_len, self._token_type = data.manifest.seq_len, data.token_type
        self._mask, self._classes = data.mask_field, {name: n for n, name in enumerate(data.manifest.classes or ())}
        self._chat = Chat(data.chat_template, data.special_tokens)
        self._paths = {
            field: data.fields.get(field)
            for field in data.manifest.kind.fields
            if field == "label" or not isinstance(inner, IdsOnly)
        }
        self._keeps_all = isinstance(getattr(inner, "inner", inner), UserPipeline)

    def _standard(self, row: Sample) -> dict[str, Any]:
        sample = dict(row) if self._keeps_all and isinstance(row, Mapping) else {}
        sample["id"] = row["id"] if self._is_numbered else -1
        for field, path in self._paths.items():
            value = dig(row, path) if path else 0
            if value is ABSENT and field == "image":  # a .png among .jpg members
                value = next((row[name] for name in FIELDS["image"].aliases if name in row), ABSENT)
            try:
                if value is ABSENT or value is None:
                    raise ValueError("is null" if value is None else "is not there")
                sample[field] = getattr(self, f"_{field}")(value, row)
            except ValueError as error:
                which = f"sample {sample['id']:,}" if self._is_numbered else "a sample"
                raise ValueError(f"the field {path!r} of {which} {error}") from None
        return sample

    def _text(self, value: Any, row: Sample) -> Any:
        if isinstance(value, str | bytes):
            return value
        if not is_chat(value):
            raise ValueError(f"is of type {type(value).__name__}, not text")
        return self._chat.render(value, row)

    def _tokens(self, value: Any, row: Sample) -> np.ndarray:
        tokens = np.frombuffer(value, self._token_type) if isinstance(value, bytes) else np.asarray(value)
        if self._mask:
            return tokens[np.asarray(dig(row, self._mask)) != 0]
        if self._seq_len and len(tokens) != self._seq_len:
            raise ValueError(
                f"has {len(tokens):,} tokens, and the first had {self._seq_len:,}. Give --seq-len to cut and pad them"
            )
        return tokens

    def _image(self, value: Any, row: Sample) -> Any:
        if isinstance(value := unwrapped_image(value), str | list):
            raise ValueError("is only a file's name" if isinstance(value, str) else f"is a list of {len(value)} images")
        return value

    def _label(self, value: Any, row: Sample) -> int:
        """A name that nobody has listed stands for a large number, which no classifier would take for a class."""
        if self._classes:
            if (name := value.decode().strip() if isinstance(value, bytes) else str(value)) not in self._classes:
                raise ValueError(f"is {name!r}, which is not among the classes")
            return self._classes[name]
        try:
            return int(value)
        except (ValueError, TypeError):
            return zlib.crc32(str(value).encode(errors="replace")) % _UNLISTED_CLASSES

    def _without_id(self, made: Any) -> Any:
        return made if self._is_numbered else {name: value for name, value in made.items() if name != "id"}

    def transform(self, sample: Sample) -> dict[str, Any]:
        return self._without_id(self.inner.transform(self._standard(sample)))

    def _standard_columns(self, columns: Columns) -> Columns:
        tokens = columns.get(self._paths.get("tokens") or "")
        if self._is_numbered and not self._keeps_all and getattr(tokens, "shape", ())[1:] == (self._seq_len,):
            return {"id": columns["id"], "tokens": tokens}
        samples = list(map(self._standard, rows_of(columns)))
        standard: Columns = {name: [sample[name] for sample in samples] for name in samples[0]}
        numbers = ("id", "label", *(["tokens"] if self._seq_len else []))
        return standard | {name: np.array(standard[name]) for name in numbers if name in ("id", *self._paths)}

    def arrays(self, columns: Columns) -> Columns:
        return self._without_id(self.inner.arrays(self._standard_columns(columns)))

    def contiguous(self, samples: list[Sample]) -> Columns:
        return self._without_id(self.inner.contiguous(list(map(self._standard, samples))))

    def block(self, columns: Columns) -> Columns:
        return self.inner.block(self._standard_columns(columns))

    def from_block(self, arrays: Columns) -> Any:
        return self.inner.from_block(arrays)
