"""The libraries as people set them up, on the prepared data that each test gives."""

import os
import shutil

import datasets
import litdata
import ray.data
import streaming
import webdataset as wds
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import feedbench


def _torch(ctx, dataset, **more):
    return DataLoader(dataset, ctx.batch_size, num_workers=ctx.num_workers, **more)


def lit(ctx, **settings):
    dataset = litdata.StreamingDataset(ctx.path("litdata"), shuffle=True, **settings)
    return litdata.StreamingDataLoader(dataset, batch_size=ctx.batch_size, num_workers=ctx.num_workers)


def lit_keeps_all(ctx):
    return lit(ctx, drop_last=False)


def _stream(ctx):
    return datasets.Dataset.from_parquet(ctx.shards("parquet"), streaming=True, cache_dir=ctx.scratch)


def hf_plain(ctx):
    return _torch(ctx, _stream(ctx))


def hf_sharded(ctx):
    return _torch(ctx, _stream(ctx).shard(4, 0))


def hf_stateful(ctx):
    return StatefulDataLoader(_stream(ctx).shuffle(seed=0, buffer_size=50, max_buffer_input_shards=1), ctx.batch_size)


def hf_filtered(ctx):
    return _torch(
        ctx, split_dataset_by_node(_stream(ctx), ctx.rank, ctx.world_size).filter(lambda row: row["id"] >= 50)
    )


def hf_first_exhausted(ctx, strategy="first_exhausted"):
    rows = datasets.Dataset.from_parquet(ctx.shards("parquet"), cache_dir=ctx.scratch)
    parts = rows.select(range(360)), rows.select(range(360, 400))
    mixed = datasets.interleave_datasets(list(parts), [0.5, 0.5], seed=0, stopping_strategy=strategy)
    return _torch(ctx, mixed, sampler=DistributedSampler(mixed, drop_last=True))


def hf_all_exhausted(ctx):
    return hf_first_exhausted(ctx, "all_exhausted")


def _prepared_by_accelerate(ctx, split=False, **settings):
    import accelerate

    rows = [(float(number), number % 3) for number in range(205)]
    loader = _torch(ctx, rows, **{"sampler": DistributedSampler(rows)} if split else {"shuffle": True})
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**settings))
    return accelerator.prepare(loader)


def accelerate_alone(ctx):
    return _prepared_by_accelerate(ctx)


def accelerate_after_a_sampler(ctx):
    return _prepared_by_accelerate(ctx, split=True)


def accelerate_stateful(ctx):
    return _prepared_by_accelerate(ctx, use_stateful_dataloader=True, use_seedable_sampler=True, data_seed=1)


def _tars(ctx, shards=None, **settings):
    dataset = wds.WebDataset(shards or ctx.shards("webdataset"), **{"shardshuffle": False} | settings)
    return dataset.map(lambda sample: {"id": int(sample["__key__"])})


def wds_plain(ctx):
    return _torch(ctx, _tars(ctx))


def wds_unchecked(ctx):
    return _torch(ctx, _tars(ctx, empty_check=False))


def wds_by_node(ctx):
    return _torch(ctx, _tars(ctx, nodesplitter=wds.split_by_node))


def wds_unsplit(ctx):
    return _torch(ctx, _tars(ctx, nodesplitter=None))


def wds_resampled(ctx, workers_told=True):
    samples = ctx.data.manifest.samples // (ctx.num_workers if workers_told else 1)
    return _torch(ctx, _tars(ctx, resampled=True).with_epoch(samples))


def wds_epoch_on_the_data_set(ctx):
    return wds_resampled(ctx, workers_told=False)


def wds_swallows(ctx):
    first, *others = ctx.shards("webdataset")
    os.truncate(cut := shutil.copy(first, ctx.scratch), os.path.getsize(first) // 3)
    return _torch(ctx, _tars(ctx, [cut, *others], shardshuffle=32, handler=wds.warn_and_continue))


def wds_detshuffle(ctx):
    dataset = _tars(ctx).compose(wds.detshuffle(50, initial=50, seed=1))
    return feedbench.declare(_torch(ctx, dataset), shuffles=True)


def _mosaic(ctx):
    return streaming.StreamingDataset(local=ctx.path("mds"), shuffle=True, batch_size=ctx.batch_size)


def mosaic(ctx):
    return _torch(ctx, _mosaic(ctx))


def mosaic_wrapped(ctx):
    class Wrapper(Dataset):
        inner = _mosaic(ctx)

        def __len__(self):
            return len(self.inner)

        def __getitem__(self, index):
            return self.inner[index]

    return _torch(ctx, Wrapper())


def ray_split(ctx):
    def split():
        context = ray.data.DataContext.get_current()
        context.use_datasource_v2, context.execution_options.preserve_order = False, True
        return ray.data.read_parquet(ctx.path("parquet"), override_num_blocks=1).streaming_split(2, equal=True)

    return ctx.share(split)[ctx.rank].iter_batches(batch_size=ctx.batch_size)
