"""One writer for each format. Each takes a shard's samples as Arrow record batches."""

from actors.contracts.names import Format
from actors.prepare.formats.base import Writer
from actors.prepare.formats.columnar import ArrowWriter, ParquetWriter
from actors.prepare.formats.lit import LitDataWriter
from actors.prepare.formats.mds import MdsWriter
from actors.prepare.formats.tar import TarWriter

WRITERS: dict[Format, type[Writer]] = {
    "parquet": ParquetWriter,
    "webdataset": TarWriter,
    "mds": MdsWriter,
    "litdata": LitDataWriter,
    "arrow": ArrowWriter,
}
