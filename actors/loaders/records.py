"""Reading the records of the array_record format. Grain's processes import this, and do without torch."""

import struct
from typing import Any

import numpy as np

from feedbench.actors.contracts.manifest import Manifest
from feedbench.actors.modalities.pipeline import Columns, Pipeline


def arrays_of_records(manifest: Manifest, pipeline: Pipeline, records: list[bytes]) -> Columns:
    """A batch of them, transformed. `pipeline.tensors` finishes it."""
    names = manifest.kind.fields
    head, ids, values = struct.Struct(f"<{1 + len(names)}q"), [], {name: list[Any]() for name in names}
    for record in records:
        number, *sizes = head.unpack_from(record)
        ids.append(number)
        view, start = memoryview(record), head.size
        for column, size in zip(values.values(), sizes, strict=True):
            column.append(view[start : start + size])
            start += size
    columns: Columns = {"id": np.array(ids)}
    for name, views in values.items():
        if name == "text":
            columns[name] = [str(view, "utf-8") for view in views]
        elif name == "image":
            columns[name] = views if pipeline.takes_views else list(map(bytes, views))
        elif name == "label":
            columns[name] = np.frombuffer(bytearray().join(views), np.int64)
        else:
            assert manifest.tokenizer
            columns[name] = np.frombuffer(bytearray().join(views), manifest.tokenizer.token_type).reshape(len(ids), -1)
    return pipeline.arrays(columns)
