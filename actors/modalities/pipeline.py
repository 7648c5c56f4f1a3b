"""The work between a stored sample and a batch, which every loader shares.

A loader that reads samples calls `transform` on each, then `collate`. One that reads columns calls `arrays`, then
`tensors`. Both ways give the same batch. Torch is imported only where it is needed: Ray Data's tasks do without.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from feedbench.actors.contracts.reference import Reference

Sample = Mapping[str, Any]
Columns = dict[str, Any]


class Pipeline:
    fields: frozenset[str] = frozenset()  # of a transformed sample, where all are numbers or NumPy arrays
    takes_views = False  # whether `arrays` can do with a memoryview in place of bytes, and keeps none

    def transform(self, sample: Sample) -> dict[str, Any]:
        return {"id": int(sample["id"])}

    def collate(self, samples: list[Any]) -> Any:
        from torch.utils.data import default_collate

        if self.fields and type(samples[0]) is dict and samples[0].keys() <= self.fields:
            # Stacking in NumPy is several times as fast as making a tensor of each sample first.
            return self.tensors({name: np.array([sample[name] for sample in samples]) for name in samples[0]})
        return default_collate(samples)

    def transform_and_collate(self, samples: list[Sample]) -> Any:
        """Reading a whole batch and then transforming it is faster than taking turns, above all beside threads."""
        return self.collate([self.transform(sample) for sample in samples])

    def arrays(self, columns: Columns) -> Columns:
        return _stacked([self.transform(sample) for sample in rows_of(columns)])

    def contiguous(self, samples: list[Sample]) -> Columns:
        """Stored samples as a batch that `tensors` will finish, for a hand-over that cannot carry strides."""
        return self.transform_and_collate(samples)

    def tensors(self, arrays: Columns) -> dict[str, Any]:
        return {name: as_tensor(values) for name, values in arrays.items()}

    def block(self, columns: Columns) -> Columns:
        """Like `arrays`, for rows that will be cut into other batches. `from_block` finishes each of those."""
        return self.arrays(columns)

    def from_block(self, arrays: Columns) -> Any:
        return self.tensors(arrays)

    def example(self, size: int) -> Any:
        """A made-up batch of the right shape, to warm a model with."""
        raise NotImplementedError


class Wrapping(Pipeline):
    """Does what another does, but for the steps that it overrides."""

    def __init__(self, inner: Pipeline) -> None:
        self.inner = inner

    def transform(self, sample: Sample) -> dict[str, Any]:
        return self.inner.transform(sample)

    def collate(self, samples: list[Any]) -> Any:
        return self.inner.collate(samples)

    def arrays(self, columns: Columns) -> Columns:
        return self.inner.arrays(columns)

    def tensors(self, arrays: Columns) -> dict[str, Any]:
        return self.inner.tensors(arrays)

    def example(self, size: int) -> Any:
        return self.inner.example(size)


class IdsOnly(Pipeline):
    """All that `audit` needs. They stay arrays, since a tensor would cross from its worker in shared memory."""

    def __init__(self, with_labels: bool = False) -> None:
        self._names = ("id", "label") if with_labels else ("id",)
        self.fields = frozenset(self._names)

    def transform(self, sample: Sample) -> dict[str, Any]:
        return {name: int(sample[name]) for name in self._names}

    def tensors(self, arrays: Columns) -> dict[str, Any]:
        return arrays


class UserPipeline(Pipeline):
    """A user's own transform. The id stays with the sample whatever the transform returns."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    @cached_property
    def _function(self) -> Callable[[Any], Any]:
        return self._reference.load()

    def __reduce__(self) -> tuple[Any, ...]:
        return UserPipeline, (self._reference,)

    def transform(self, sample: Sample) -> dict[str, Any]:
        result = self._function(dict(sample))
        if result is None:
            raise TypeError(f"the transform {self._reference.label} returned None, where it must return the sample")
        if isinstance(result, tuple | list) and any(hasattr(item, "shape") for item in result):
            result = {str(position): item for position, item in enumerate(result)}
        return {"id": sample.get("id"), **(result if isinstance(result, Mapping) else {"data": result})}


def rows_of(columns: Columns) -> list[dict[str, Any]]:
    lists = [values.tolist() if getattr(values, "ndim", 0) == 1 else values for values in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def columns_of(table: Any) -> Columns:
    """An Arrow table as NumPy arrays for its numbers, and lists for all else."""
    return dict(zip(table.schema.names, map(_values_of, table.columns), strict=True))


def _values_of(column: Any) -> Any:
    from pyarrow import types

    if types.is_integer(column.type) and not column.null_count:
        return column.to_numpy()
    inner = getattr(column.type, "value_type", None)
    if inner is None or not types.is_integer(inner) or types.is_dictionary(column.type) or column.null_count:
        return column.to_pylist()
    rows = column.combine_chunks()
    rows = getattr(rows, "storage", rows)
    flat = rows.flatten().to_numpy(zero_copy_only=False)
    if types.is_fixed_size_list(rows.type):
        return flat.reshape(len(rows), -1)
    lengths = np.diff(rows.offsets.to_numpy())
    is_even = len(rows) and (lengths == lengths[0]).all()
    return flat.reshape(len(rows), lengths[0]) if is_even else np.split(flat, lengths.cumsum()[:-1])


def _stacked(samples: list[dict[str, Any]]) -> Columns:
    columns = {name: [sample[name] for sample in samples] for name in samples[0]}
    return {name: v if isinstance(v[0], str | bytes | Mapping) else np.asarray(v) for name, v in columns.items()}


def as_tensor(values: Any) -> Any:
    import torch

    if not isinstance(values, np.ndarray):
        return values
    if values.dtype.kind not in "biuf":
        return values.tolist()
    return torch.from_numpy(values if values.flags.writeable else values.copy())
