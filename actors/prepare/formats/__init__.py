"""One writer for each format. Each takes a shard's samples as Arrow record batches."""

from feedbench.actors.contracts.names import Format
from feedbench.actors.prepare.formats.base import Writer
from feedbench.actors.prepare.formats.columnar import ArrowWriter, ParquetWriter
from feedbench.actors.prepare.formats.files import FilesWriter
from feedbench.actors.prepare.formats.lit import LitDataWriter
from feedbench.actors.prepare.formats.mds import MdsWriter
from feedbench.actors.prepare.formats.memmap import MemmapWriter
from feedbench.actors.prepare.formats.records import RecordsWriter
from feedbench.actors.prepare.formats.tar import TarWriter

WRITERS: dict[Format, type[Writer]] = {
    "parquet": ParquetWriter,
    "webdataset": TarWriter,
    "mds": MdsWriter,
    "litdata": LitDataWriter,
    "arrow": ArrowWriter,
    "files": FilesWriter,
    "memmap": MemmapWriter,
    "array_record": RecordsWriter,
}
