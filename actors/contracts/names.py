"""The names that users type. The command line imports this to print its help, so it imports nothing heavy."""

from typing import Literal, get_args

Modality = Literal["text", "tokens", "images", "image+text"]
Format = Literal["parquet", "webdataset", "mds", "litdata", "arrow"]

MODALITIES: tuple[Modality, ...] = get_args(Modality)
FORMATS: tuple[Format, ...] = get_args(Format)
OUR_LOADER = "arrow"

FIELDS: dict[Modality, tuple[str, ...]] = {
    "text": ("id", "text"),
    "tokens": ("id", "tokens"),
    "images": ("id", "image", "label"),
    "image+text": ("id", "image", "text"),
}
TAR_MEMBERS = {"text": "txt", "tokens": "npy", "image": "jpg", "label": "cls"}
SHARD_COUNT = b"feedbench.shards"  # in an Arrow shard's metadata, for a folder that is copied without its manifest
