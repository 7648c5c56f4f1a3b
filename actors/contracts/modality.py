"""The kinds of data. All that prepare, the plan and the loaders know of one is its entry here."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal


@dataclass(frozen=True)
class SampleField:
    aliases: tuple[str, ...]  # what sources call it, best first
    tar_member: str


_FILE_NAMES = ("file_name", "filepath", "filename", "file_path", "image_path")
FIELDS = {
    "text": SampleField(("text", "txt", "caption", "messages", "conversations", "conversation"), "txt"),
    "tokens": SampleField(("tokens", "input_ids", "npy"), "npy"),
    "image": SampleField(
        ("image", "jpg", "jpeg", "png", "webp", "img", "gif", "bmp", "tif", "tiff", "images", *_FILE_NAMES), "jpg"
    ),
    "label": SampleField(("label", "cls", "class", "labels", "fine_label"), "cls"),
}


@dataclass(frozen=True)
class Modality:
    fields: tuple[str, ...]  # of a stored sample, after its id
    module: str  # in actors.modalities, with `pipeline(data, seq_len)`
    model: str  # in actors.modalities.models, which it feeds on a GPU
    piece_bytes: int  # of input for one task. Fixed, so that the pieces never depend on the cluster

    @property
    def is_packed(self) -> bool:
        """Whether prepare tokenises documents and cuts them into samples of equal length."""
        return "tokens" in self.fields

    @property
    def has_tokenizer(self) -> bool:
        return self.is_packed or "text" in self.fields

    @property
    def source_fields(self) -> tuple[str, ...]:
        return ("text", "tokens") if self.is_packed else self.fields

    @property
    def import_name(self) -> str:
        return f"feedbench.actors.modalities.{self.module}"


MODALITIES = {
    "text": Modality(("text",), "text", "gpt2", 32 << 20),
    "tokens": Modality(("tokens",), "tokens", "gpt2", 2 << 20),  # tokenising is slow
    "images": Modality(("image", "label"), "images", "resnet18", 16 << 20),
    "image+text": Modality(("image", "text"), "image_text", "clip", 16 << 20),
}

if TYPE_CHECKING:
    ModalityName = str
else:
    ModalityName = Literal[*MODALITIES]
