"""LitData."""

import os
from collections.abc import Iterator
from typing import Any

from botocore import UNSIGNED
from botocore.config import Config
from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import downloader
from obstore.store import S3Store

from feedbench.actors.contracts import s3, storage
from feedbench.actors.contracts.context import LoaderContext, declare
from feedbench.actors.loaders.common import worker_settings
from feedbench.actors.loaders.lit_tokens import as_blocks
from feedbench.actors.modalities.pipeline import Pipeline

_DATASET_OPTIONS = ("item_shuffle_window", "max_pre_download", "max_cache_size")
_LOADER_OPTIONS = ("backend", "shm_coalesce_threshold_bytes")


class _Loader(StreamingDataLoader):
    """LitData's pool of shared memory would transpose channels-last images, so they cross as they lie."""

    pipeline: Pipeline

    def __iter__(self) -> Iterator[Any]:
        return (self.pipeline.tensors(batch) for batch in super().__iter__())


def _reach(access: s3.S3Access) -> dict[str, Any]:
    """Options for boto3, which fetches the index. obstore fetches the chunks, and LitData has no settings for it."""
    if (access.endpoint or "").startswith("http://"):
        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    options: dict[str, Any] = {"region_name": access.region}  # obstore follows no redirect to another region
    if access.anonymous:
        options["config"] = Config(signature_version=UNSIGNED)
        place: Any = {"region": access.region} | ({"endpoint": access.endpoint} if access.endpoint else {})
        downloader._build_obstore_s3_store = lambda bucket, _: S3Store(
            bucket, config=place, skip_signature=True, client_options=downloader._OBSTORE_CLIENT_OPTIONS
        )
    return options


def make(ctx: LoaderContext) -> Any:
    path, samples = ctx.path("litdata"), ctx.data.manifest.samples
    drop_last = ctx.drop_last or ctx.world_size > 1  # or the last rank gets all that is left over, and DDP hangs
    os.environ["LITDATA_POSIX_MAX_WORKERS"] = "0"  # or it would start fewer workers than the record says
    has_blocks = ctx.options["token_loader"] and ctx.data.manifest.modality == "tokens"
    item_loader, collate = as_blocks(ctx) if has_blocks else (None, ctx.pipeline.contiguous)
    dataset = StreamingDataset(
        path,
        item_loader=item_loader,
        cache_dir=f"{ctx.scratch}/litdata" if storage.is_remote(path) else None,
        storage_options=_reach(s3.access(path)) if s3.is_s3(path) else None,
        shuffle=ctx.shuffle,
        drop_last=drop_last,
        seed=ctx.seed,
        **{name: ctx.options[name] for name in _DATASET_OPTIONS},
    )
    batch_size = min(ctx.batch_size, samples // ctx.world_size)  # or too little data would all be dropped
    settings = worker_settings(ctx) | {name: ctx.options[name] for name in _LOADER_OPTIONS}
    loader = _Loader(dataset, batch_size=batch_size, collate_fn=collate, **settings)
    loader.pipeline = ctx.pipeline
    dropped = samples % (ctx.world_size * batch_size) * drop_last
    return declare(loader, shuffles=ctx.shuffle, max_missing=dropped)
