"""A user's own shards, described as a prepared data set is, so that the same loaders read them where they lie."""

from collections.abc import Collection
from typing import ClassVar, Self

from pydantic import Field

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.manifest import Prepared
from feedbench.actors.contracts.names import Format


class InPlace(Prepared):
    """The manifest is stored nowhere. Its files are `<format>/<path below folder>`, and an id is a sample's place."""

    is_in_place: ClassVar[bool] = True
    format: Format
    fields: dict[str, str]  # what the shards call each field of the modality
    counted: bool  # or else the shards' samples are estimated from their sizes
    compressed: bool = False  # so that its library would unpack shards beside them
    reads_all_columns: bool = False
    token_type: str | None = None
    block_size: int | None = None  # of LitData's TokensLoader, whose chunks have no samples of their own
    mask_field: str | None = None  # of tokens that are stored with their padding
    padded_to: int | None = None  # their length, where no other is asked for
    has_chat: bool = False
    has_class_names: bool = False
    tokenizer_folder: str | None = None
    chat_template: str | None = None
    special_tokens: dict[str, str] = Field(default_factory=dict)
    stored_columns: list[str] = Field(default_factory=list)

    @property
    def tokenizer_file(self) -> str:
        return f"{self.tokenizer_folder}/tokenizer.json"

    @property
    def is_compressed(self) -> bool:
        return self.compressed

    @property
    def a_file(self) -> str:
        return self.shards(self.format)[0]

    @property
    def columns(self) -> list[str] | None:
        tops = {top for path in self.fields.values() for top in (path, path.partition(".")[0])}
        tops |= {"tools", "system"} if self.has_chat else {self.mask_field or ""}
        return None if self.reads_all_columns else [name for name in self.stored_columns if name in tops]

    def format_of(self, *formats: Format) -> Format:
        return self.format if self.format in formats else formats[0]

    def path(self, format: str) -> str:
        if format != self.format:
            raise UsageError(f"the shards in {self.folder} are {self.format}, and not {format}.")
        return self.folder

    def _shard_names(self, format: str) -> list[str]:
        return list(self.manifest.files) if format == self.format else []

    def shards(self, format: str) -> list[str]:
        return [self.folder + name.removeprefix(format) for name in self._shard_names(format)]

    def files_of(self, formats: Collection[str]) -> list[str]:
        return self.shards(self.format) if self.format in formats else []

    def for_ranks(self) -> Self:
        return self
