"""The built-in loaders. Each is one spec here, and one recipe: a function `make(ctx)`, just as a user's loader is.

This table imports none of their libraries, so the driver can check a job without them.
"""

import shlex
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from feedbench.actors.contracts.base import Frozen
from feedbench.actors.contracts.names import Format


class TorchOptions(Frozen):
    prefetch_factor: PositiveInt = 2
    persistent_workers: bool = True


class BufferOptions(TorchOptions):
    shuffle_buffer: PositiveInt = 1000


class StreamingOptions(TorchOptions):
    shuffle_algo: Literal["py1e", "py1br", "py1s", "py2s", "naive"] = "py1e"
    shuffle_block_size: PositiveInt | None = None
    num_canonical_nodes: PositiveInt | None = None
    predownload: PositiveInt | None = None
    cache_limit: PositiveInt | str = "20gb"
    skip_local_lock: bool = True


class LitDataOptions(TorchOptions):
    item_shuffle_window: NonNegativeInt | str | None = None
    max_pre_download: PositiveInt = 2
    max_cache_size: PositiveInt | str = "20GB"
    token_loader: bool = True
    backend: Literal["process", "thread"] = "process"
    shm_coalesce_threshold_bytes: NonNegativeInt = 0  # one shared segment for each batch, however small


class BackendOptions(Frozen):
    backend: Literal["thread", "process"] = "thread"
    prefetch_factor: PositiveInt = 2


class RayOptions(Frozen):
    local_shuffle_buffer_size: PositiveInt | None = None
    prefetch_batches: NonNegativeInt = 2
    override_num_blocks: PositiveInt | None = None
    use_datasource_v2: bool = False  # Ray's default reader starts eight actors in each epoch, just to read footers


@dataclass(frozen=True)
class LoaderSpec:
    recipe: str  # its module in `recipes`
    format: Format
    options: type[Frozen]
    search: dict[str, list[Any]]  # what `tune` tries unless the job says otherwise
    libraries: dict[str, str]  # the modules that it imports, by the distributions whose versions a run records
    also_in_place: tuple[Format, ...] = ()  # other formats of a user's shards that it reads
    imports_late: tuple[str, ...] = ()  # what its library imports only once it is used, and so would in each trial
    needs_ray: bool = False
    splits_by_shard: bool = False  # a reader with less than a shard of its own wastes work, or idles
    local_only: bool = False
    prepared_only: bool = False
    copies_first: bool = False  # all of the data, while it is built
    misreads: tuple[str, ...] = ()  # what its library takes for syntax in a path
    misreads_remote: tuple[str, ...] = ()  # and in a URI too
    installed_apart: tuple[str, ...] = ()  # pip's arguments, where feedbench's own install does not bring its libraries
    field: str | None = None  # that a modality must have
    uses_botocore: bool = True  # for S3, so that we can count what it fetches

    @property
    def module(self) -> str:
        return f"{__name__}.recipes.{self.recipe}"

    def how_to_install(self) -> str | None:
        """None where it is there."""
        if not self.installed_apart or all(map(find_spec, self.libraries.values())):
            return None
        return f"{', '.join(self.libraries)} is not installed. Run: pip install {shlex.join(self.installed_apart)}"

    @property
    def formats(self) -> tuple[Format, ...]:
        return self.format, *self.also_in_place

    def misread_in(self, folder: str) -> str | None:
        marks = self.misreads + self.misreads_remote if "://" in folder else self.misreads
        return next((mark for mark in marks if mark in folder), None)


_URL_MARKS = ("?", "#")
_PREFETCH: dict[str, list[Any]] = {"prefetch_factor": [2, 8]}
_BUFFER: dict[str, list[Any]] = {"shuffle_buffer": [1000, 200, 5000]}

_BACKENDS: dict[str, list[Any]] = {"backend": ["thread", "process"]}

_DATASETS = {"datasets": "datasets", "torchdata": "torchdata"}

BUILT_IN = {
    "webdataset": LoaderSpec(
        "web_dataset",
        "webdataset",
        BufferOptions,
        _PREFETCH | _BUFFER,
        {"webdataset": "webdataset"},
        splits_by_shard=True,
    ),
    "streaming": LoaderSpec(
        "mosaic",
        "mds",
        StreamingOptions,
        _PREFETCH | {"shuffle_algo": ["py1e", "py1br", "py1s"]},
        {"mosaicml-streaming": "streaming"},
        installed_apart=("--no-deps", "mosaicml-streaming>=0.13,<0.14"),
        misreads_remote=_URL_MARKS,
    ),
    "ray": LoaderSpec(
        "ray_data",
        "parquet",
        RayOptions,
        {"prefetch_batches": [2, 8], "local_shuffle_buffer_size": [None, 1000]},
        {"ray": "ray"},
        imports_late=("aiohttp",),
        needs_ray=True,
        uses_botocore=False,
        splits_by_shard=True,
    ),
    "hf": LoaderSpec(
        "hf_streaming",
        "parquet",
        BufferOptions,
        _PREFETCH | _BUFFER,
        _DATASETS,
        ("arrow",),
        imports_late=("scipy.io",),
        splits_by_shard=True,
        misreads=("::",),
    ),
    "hf-map": LoaderSpec(
        "hf_map",
        "parquet",
        TorchOptions,
        _PREFETCH,
        _DATASETS,
        ("arrow",),
        imports_late=("scipy.io",),
        copies_first=True,
        misreads=("::",),
    ),
    "litdata": LoaderSpec(
        "lit_data",
        "litdata",
        LitDataOptions,
        _PREFETCH,
        {"litdata": "litdata"},
        splits_by_shard=True,
        uses_botocore=False,
        misreads_remote=_URL_MARKS,
    ),
    "arrow": LoaderSpec("arrow", "arrow", TorchOptions, _PREFETCH, {}, prepared_only=True, uses_botocore=False),
    "torch": LoaderSpec(
        "plain_torch", "files", TorchOptions, _PREFETCH, {}, local_only=True, prepared_only=True, field="image"
    ),
    "memmap": LoaderSpec(
        "numpy_memmap", "memmap", TorchOptions, _PREFETCH, {}, local_only=True, prepared_only=True, field="tokens"
    ),
    "grain": LoaderSpec(
        "google_grain",
        "array_record",
        BackendOptions,
        _BACKENDS,
        {"grain": "grain", "array-record": "array_record"},
        local_only=True,
        prepared_only=True,
        installed_apart=("grain>=0.2.19", "array-record>=0.10"),
    ),
    "spdl": LoaderSpec(
        "meta_spdl",
        "arrow",
        BackendOptions,
        _BACKENDS,
        {"spdl-core": "spdl"},
        local_only=True,
        prepared_only=True,
        installed_apart=("spdl-core>=0.8",),
    ),
}
LOADER_LIBRARIES = {name: module for spec in BUILT_IN.values() for name, module in spec.libraries.items()}
DEFAULT_LOADERS = ("webdataset", "streaming", "ray")
