"""The modality and fields of shards, from their first samples."""

from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.modality import FIELDS, MODALITIES
from feedbench.actors.in_place.finding import Found
from feedbench.actors.modalities import values
from feedbench.actors.modalities.values import ABSENT, dig
from feedbench.actors.prepare.pieces import NO_LABEL, BadSample, FieldSpec, FileRange, plain
from feedbench.actors.prepare.rows import Fields
from feedbench.actors.prepare.sources import lit, mds, survey, tables, tars

_READERS = {"webdataset": tars.read, "parquet": tables.read_parquet, "arrow": tables.read_arrow, "mds": mds.read}
_ROWS, _FILES = 32, 8
_MASK = "attention_mask"


@dataclass
class Look:
    modality: str
    fields: dict[str, str]
    columns: list[str]
    examples: dict[str, list[Any]] = field(default_factory=dict)  # by field
    mask_field: str | None = None


def _first_rows(found: Found) -> list[Any]:
    rows: list[Any] = []
    if found.format == "litdata" and found.index:
        parts = lit.parts_of(found.folder, found.index)
    else:
        parts = [FileRange(_READERS[found.format], file.path, file.size) for file in found.files[:_FILES]]
    for part in parts[:_FILES]:
        try:
            with closing(part.reader(part, FieldSpec("text", reads_all=True))) as read:  # type: ignore[type-var]
                for place, row in islice(read, _ROWS - len(rows)):
                    if isinstance(row, BadSample):
                        raise UsageError(f"{place}: {row}")
                    rows.append(row)
        except Exception as error:
            raise survey.unreadable(part.path, error) from error
        if len(rows) >= _ROWS or (rows and found.format == "litdata"):
            break
    if not rows:
        raise UsageError(f"the first shards in {found.folder} hold no sample.")
    return rows


def _is_image(value: Any) -> bool:
    is_pixels = isinstance(value, np.ndarray) and value.ndim == 3 and value.dtype == np.uint8
    return is_pixels or values.looks_like_image(values.unwrapped_image(value))


def _are_tokens(value: Any, is_named: bool) -> bool:
    if isinstance(value, bytes):
        return is_named and not values.is_text(value) and not len(value) % 2
    if isinstance(value, list):
        return bool(value) and all(type(each) is int for each in value)
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"


class _Rows:
    def __init__(self, rows: list[Any], folder: str) -> None:
        self.rows, self._folder = rows, folder
        self.paths = list(dict.fromkeys(path for row in rows for path, _ in values.leaves(row)))

    def values(self, path: str) -> list[Any]:
        return [value for row in self.rows if (value := dig(row, path)) is not ABSENT and value is not None]

    def holds(self, path: str, field: str, is_named: bool = True) -> bool:
        found = self.values(path)
        if field == "tokens":
            return any(_are_tokens(value, is_named) for value in found)
        return bool(found) and all(map(_is_image if field == "image" else values.is_text, found))

    def by_name(self, field: str) -> str | None:
        last = {plain(path.rpartition(".")[2]): path for path in sorted(self.paths, key=len, reverse=True)}
        return next(
            (last[name] for name in FIELDS[field].aliases if name in last and self.holds(last[name], field)), None
        )

    def by_content(self, field: str) -> str | None:
        """Of several, the largest. In a tar a class is text too."""
        paths = [path for path in self.paths if field != "text" or plain(path) not in FIELDS["label"].aliases]
        fitting = [path for path in paths if self.holds(path, field, is_named=False)]
        return max(fitting, key=lambda path: sum(len(str(value)) for value in self.values(path)), default=None)

    def refusal(self, trouble: str) -> UsageError:
        return UsageError(
            f"the shards in {self._folder} {trouble}. Their fields are {', '.join(map(repr, self.paths[:30]))}."
        )


def first_look(
    found: Found, modality: str | None, text_field: str | None, label_field: str | None, image_field: str | None
) -> Look:
    rows = _Rows(_first_rows(found), found.folder)
    given = {"image": image_field, "tokens" if text_field and rows.holds(text_field, "tokens") else "text": text_field}
    for name, path in given.items():
        if path and not rows.holds(path, name):
            raise rows.refusal(f"have no {name} in {path!r}" if rows.values(path) else f"have no field {path!r}")
    paths = {name: given.get(name) or rows.by_name(name) for name in ("image", "text", "tokens")}
    paths["image"] = paths["image"] or rows.by_content("image")
    label = (
        _label(rows, label_field)
        if modality == "images" or (paths["image"] and not modality and not text_field)
        else None
    )
    if not modality:
        if paths["image"]:
            modality = "image+text" if text_field or (paths["text"] and not label) else "images"
        elif given.get("text") or paths["text"] or paths["tokens"]:
            modality = "tokens" if paths["tokens"] and not given.get("text") else "text"
        else:
            modality = "tokens" if rows.by_content("tokens") else "text"
    if label_field and modality != "images":
        raise UsageError(f"--label-field is for images, and these shards are read as {modality}.")
    fields = {"label": label} if label and modality == "images" else {}
    for name in set(MODALITIES[modality].fields) - {"label"}:
        if not (path := paths[name] or rows.by_content(name)):
            raise rows.refusal(f"hold no {name}" + (" as bytes" if name == "image" else ""))
        fields[name] = path
    columns = list(dict.fromkeys(name for row in rows.rows for name in row))
    fields = {name: fields[name] for name in MODALITIES[modality].fields if name in fields}
    is_padded = modality == "tokens" and any(
        not np.all(each) for each in rows.values(_MASK) if not isinstance(each, bytes)
    )
    examples = {name: rows.values(path) for name, path in fields.items()}
    return Look(modality, fields, columns, examples, _MASK if is_padded else None)


def _label(rows: _Rows, given: str | None) -> str | None:
    try:
        path = Fields(FieldSpec("images", label_field=given)).label_field(rows.rows[0])
    except BadSample:
        raise rows.refusal(f"have no field {given!r}") from None
    except UsageError as error:
        raise UsageError(f"{error}, or give --label-field {NO_LABEL}.") from None
    if path or given:
        return path
    numbers = [path for path in rows.paths if path.isdecimal() and isinstance(dig(rows.rows[0], path), int)]
    return numbers[0] if len(numbers) == 1 else None  # in a pair of an image and its class
