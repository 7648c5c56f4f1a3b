"""A prepared data set's description of itself."""

import os
from collections.abc import Collection
from contextlib import suppress
from typing import Any, ClassVar, Literal, Self

import orjson
from pydantic import Field, ValidationError

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.base import Frozen
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.layout import Layout, Loss, is_name
from feedbench.actors.contracts.modality import MODALITIES, Modality, ModalityName
from feedbench.actors.contracts.names import FORMATS, UNCOMPRESSED_FORMATS, Format

MANIFEST_FILE = "manifest.json"
MANIFEST_VERSION = 1


def entry_of(name: str) -> str:
    """The top-level entry that a file of a data set lies in, or is: a format, "tokenizer" or "skipped.jsonl"."""
    return name.partition("/")[0]


class TokenizerInfo(Frozen):
    name: str
    digest: str
    vocab_size: int
    end_of_text: int

    @property
    def token_type(self) -> str:
        return "uint16" if self.vocab_size <= 1 << 16 else "int32"


class Manifest(Frozen):
    """Samples have the ids 0 to samples - 1, in stored order, and every format splits them into the same shards."""

    version: int = MANIFEST_VERSION
    modality: ModalityName
    fingerprint: str  # of the input files and of every setting that changes the samples or the shards
    inputs: list[str]
    settings: dict[str, Any]  # those of prepare that shape the samples and shards
    built_in_sample: bool
    shard_samples: list[int]
    files: dict[str, int]  # size in bytes, by path below the data set's folder
    checksums: dict[str, str] = Field(default_factory=dict)  # by the same paths; older data sets have none
    skipped: int = 0
    classes: list[str] | None = None  # the name of each label, where the source names them
    num_classes: int | None = None
    seq_len: int | None = None
    tokenizer: TokenizerInfo | None = None
    shuffled: bool = False  # by prepare
    chat_rendering: Literal["template", "plain"] | None = None  # where the source held conversations
    source: str | None = None  # a digest of the input files and fields, which all layouts of them share
    loss: Loss | None = None  # None where every pixel is the source's
    full_samples: int | None = None  # about how many there would be without --limit
    prepare_seconds: dict[str, float] = Field(default_factory=dict)  # by format, had that been the only one

    @property
    def layout(self) -> Layout:
        return Layout(**{name: self.settings[name] for name in Layout.model_fields if name in self.settings})

    @property
    def kind(self) -> Modality:
        return MODALITIES[self.modality]

    @property
    def samples(self) -> int:
        return sum(self.shard_samples)

    @property
    def is_part_of_unknown(self) -> bool:
        """--limit cut an input whose size was not seen."""
        return self.settings.get("limit") == self.samples and not self.full_samples

    @property
    def is_in_random_order(self) -> bool:
        """The built-in sample's are independent draws."""
        return self.shuffled or self.built_in_sample

    @property
    def entries(self) -> set[str]:
        return set(map(entry_of, self.files))

    @property
    def formats(self) -> list[Format]:
        entries = self.entries
        return [name for name in FORMATS if name in entries]


class Prepared(Frozen):
    """A data set and where it lies."""

    folder: str
    manifest: Manifest
    is_in_place: ClassVar[bool] = False

    @property
    def tokenizer_file(self) -> str:
        return f"{self.folder}/tokenizer/tokenizer.json"

    @property
    def is_compressed(self) -> bool:
        return self.manifest.layout.compression != "none"

    def path(self, format: str) -> str:
        if format in UNCOMPRESSED_FORMATS and self.is_compressed:
            raise UsageError(f"{self.folder} is compressed, and the {format} format cannot be.")
        if format not in self.manifest.formats:
            raise UsageError(
                f"{self.folder} has no {format!r} format, only {', '.join(self.manifest.formats)}. "
                f"Run the same prepare command with --formats {format}; the other formats are kept."
            )
        return f"{self.folder}/{format}"

    def shards(self, format: str) -> list[str]:
        """The shard files of a format, in stored order."""
        return [f"{self.folder}/{name}" for name in self._shard_names(format)]

    def _shard_names(self, format: str) -> list[str]:
        return sorted(name for name in self.manifest.files if name.startswith(f"{format}/shard"))

    def files_of(self, formats: Collection[str]) -> list[str]:
        return [f"{self.folder}/{name}" for name in self.manifest.files if entry_of(name) in formats]

    @property
    def a_file(self) -> str:
        """Which a node must be able to see."""
        return f"{self.folder}/{MANIFEST_FILE}"

    @property
    def columns(self) -> list[str] | None:
        """Of a table, those to read. None is all."""
        return None

    def format_of(self, *formats: Format) -> Format:
        """The one to read, for a loader that can read several."""
        return formats[0]

    def bytes_of(self, format: str) -> int:
        return sum(size for name, size in self.manifest.files.items() if entry_of(name) == format)

    def for_ranks(self) -> Self:
        """Without the checksums and the single pictures of `files`, of which there may be millions."""
        files = {name: size for name, size in self.manifest.files.items() if name.count("/") < 2}
        return self._with(files=files, checksums={})

    def first_shards(self, format: str, count: int) -> Self:
        """As if the data set ended there, for a reader of that format."""
        later = set(self._shard_names(format)[count:])
        files = {name: size for name, size in self.manifest.files.items() if name not in later}
        return self._with(files=files, shard_samples=self.manifest.shard_samples[:count])

    def _with(self, **changes: Any) -> Self:
        return self.model_copy(update={"manifest": self.manifest.model_copy(update=changes)})


def open_prepared(folder: str) -> Prepared | None:
    """The data set in a folder, or None where there is no manifest."""
    location = f"{folder}/{MANIFEST_FILE}"
    if not storage.exists(location):
        return None
    try:
        fields = orjson.loads(storage.read(location))
        if isinstance(fields, dict) and "fingerprint" in fields and fields.get("version", 0) > MANIFEST_VERSION:
            raise UsageError(f"{location} was written by a newer feedbench. Upgrade feedbench to read it.")
        return Prepared(folder=folder, manifest=Manifest.model_validate(fields))
    except (orjson.JSONDecodeError, ValidationError) as error:
        raise UsageError(f"{location} is damaged, or feedbench did not write it. Choose another folder.") from error


def all_prepared(folder: str) -> dict[str, Prepared]:
    """The data sets in a folder, by name. One of a modality's own name must be sound: any other may be a stranger's."""
    found = {name: data for name in MODALITIES if (data := open_prepared(f"{folder}/{name}"))}
    for name in storage.children(folder):
        with suppress(UsageError, OSError):
            if name not in MODALITIES and is_name(name) and (data := open_prepared(f"{folder}/{name}")):
                found[name] = data
    return found


def require_prepared(location: str | os.PathLike[str] | Prepared) -> Prepared:
    if isinstance(location, Prepared):
        return location
    if not (data := open_prepared(folder := storage.absolute(location))):
        raise UsageError(f"{folder} holds no prepared data set. Give a folder such as data-output/text.")
    return data
