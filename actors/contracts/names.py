"""Names that several parts share."""

from typing import Literal, get_args

Format = Literal["parquet", "webdataset", "mds", "litdata", "arrow", "files", "memmap", "array_record"]
FORMATS: tuple[Format, ...] = get_args(Format)
SHARDED_FORMATS = FORMATS[:5]  # which prepare writes unless it is told otherwise
UNCOMPRESSED_FORMATS: tuple[Format, ...] = ("arrow", "files", "memmap")  # their readers take the bytes as they lie
INDEX_FILE, MEMMAP_FILE = "index.json", "tokens.bin"
ARROW_INDEX = ".index.json"  # hidden, since Arrow's and Hugging Face's readers take a folder's other files for shards
OWN_DATA = "own"  # in place of a data set's name
PLAIN_LOADER = "torch"
OUR_LOADER = "arrow"
TINY_MODEL = "tiny"
SHARD_COUNT = b"feedbench.shards"  # in an Arrow shard's metadata, for a folder that is copied without its manifest
# The torchvision transforms that feedbench.transforms.Recipe stands in for, by their classes' names.
RECIPE_RESIZES = ("RandomResizedCrop", "Resize")
RECIPE_MOVES = ("RandomHorizontalFlip", "RandomVerticalFlip", "CenterCrop", "RandomCrop")
RECIPE_CONVERSIONS = ("ToTensor", "ToImage", "PILToTensor", "ToDtype", "ConvertImageDtype", "ToPureTensor")
RECIPE_STEPS = (*RECIPE_RESIZES, *RECIPE_MOVES, *RECIPE_CONVERSIONS, "Normalize")
Padding = Literal["fixed", "longest"]
# The variable with the id of the process that forks an embedded Ray's workers.
WORKER_SERVER = "FEEDBENCH_WORKER_SERVER"
