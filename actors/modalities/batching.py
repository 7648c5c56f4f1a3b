"""Other ways to make a batch of transformed samples: padded to its longest, or by the user's own function."""

import pickle
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from feedbench.actors.contracts.reference import Reference
from feedbench.actors.modalities.pipeline import Columns, Pipeline, Sample, UserPipeline, Wrapping, as_tensor, rows_of

_PADDED = ("input_ids", "attention_mask")


def _narrowed(batch: Any) -> Any:
    """Padding comes last, so the columns that no row reaches are cut off."""
    if "attention_mask" not in batch:
        return batch
    width = max(int(np.count_nonzero(np.asarray(batch["attention_mask"]).any(axis=0))), 1)
    return {**batch, **{name: as_tensor(np.ascontiguousarray(np.asarray(batch[name])[:, :width])) for name in _PADDED}}


class ToLongest(Wrapping):
    def collate(self, samples: list[Any]) -> Any:
        return _narrowed(self.inner.collate(samples))

    def contiguous(self, samples: list[Sample]) -> Columns:
        return _narrowed(self.inner.contiguous(samples))

    def tensors(self, arrays: Columns) -> dict[str, Any]:
        return _narrowed(self.inner.tensors(arrays))


class Collated(Wrapping):
    """The function gets samples with no id, and text as a tokenizer gives it: in lists, not padded."""

    def __init__(self, inner: Pipeline, reference: Reference) -> None:
        self.inner, self._reference = inner, reference

    @cached_property
    def _function(self) -> Callable[[list[Any]], Any]:
        return self._reference.load()

    def __reduce__(self) -> tuple[Any, ...]:
        return Collated, (self.inner, self._reference)

    def transform(self, sample: Sample) -> dict[str, Any]:
        made = self.inner.transform(sample)
        if "attention_mask" not in made or isinstance(self.inner, UserPipeline):
            return made
        length = int(np.count_nonzero(made["attention_mask"]))
        return made | {"input_ids": made["input_ids"][:length].tolist(), "attention_mask": [1] * length}

    def collate(self, samples: list[Any]) -> Any:
        ids = [sample.get("id") for sample in samples]
        batch = self._function([{name: value for name, value in each.items() if name != "id"} for each in samples])
        if batch is None:
            raise TypeError(f"--collate {self._reference.label} returned None, where it must return the batch")
        if None in ids:
            return batch
        if isinstance(batch, tuple | list):
            batch = {str(position): item for position, item in enumerate(batch)}
        return {**(batch if isinstance(batch, Mapping) else {"data": batch}), "id": as_tensor(np.array(ids))}

    def arrays(self, columns: Columns) -> Columns:
        return self.transform_and_collate(list(rows_of(columns)))

    def tensors(self, arrays: Columns) -> dict[str, Any]:
        return arrays

    def block(self, columns: Columns) -> Columns:
        samples = np.array([pickle.dumps(self.transform(row)) for row in rows_of(columns)], object)
        return {"id": columns["id"], "sample": samples}

    def from_block(self, arrays: Columns) -> Any:
        return self.collate(list(map(pickle.loads, arrays["sample"])))


def with_batching(pipeline: Pipeline, padding: str | None, collate: Reference | None) -> Pipeline:
    return Collated(pipeline, collate) if collate else ToLongest(pipeline) if padding == "longest" else pipeline
