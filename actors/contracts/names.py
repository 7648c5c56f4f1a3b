"""Names that several parts share."""

from typing import Literal, get_args

Format = Literal["parquet", "webdataset", "mds", "litdata", "arrow"]
FORMATS: tuple[Format, ...] = get_args(Format)
OUR_LOADER = "arrow"
TINY_MODEL = "tiny"
SHARD_COUNT = b"feedbench.shards"  # in an Arrow shard's metadata, for a folder that is copied without its manifest
