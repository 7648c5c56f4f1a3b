"""The libraries as people set them up, on the prepared data that each test gives."""

import datasets
import litdata
import ray.data
import streaming
import webdataset as wds
from torch.utils.data import DataLoader, Dataset

import feedbench


def _torch(ctx, dataset, **more):
    return DataLoader(dataset, ctx.batch_size, num_workers=ctx.num_workers, **more)


def lit(ctx):
    dataset = litdata.StreamingDataset(ctx.path("litdata"), shuffle=True)
    return litdata.StreamingDataLoader(dataset, batch_size=ctx.batch_size, num_workers=ctx.num_workers)


def _stream(ctx):
    return datasets.Dataset.from_parquet(ctx.shards("parquet"), streaming=True, cache_dir=ctx.scratch)


def hf_plain(ctx):
    return _torch(ctx, _stream(ctx))


def hf_sharded(ctx):
    return _torch(ctx, _stream(ctx).shard(4, 0))


def hf_shuffled(ctx):
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    return _torch(ctx, _stream(ctx).shuffle(seed=0))


def hf_mended(ctx):
    return _torch(ctx, _stream(ctx).shuffle(seed=0, max_buffer_input_shards=1))


def _tars(ctx, **settings):
    dataset = wds.WebDataset(ctx.shards("webdataset"), **{"shardshuffle": False} | settings)
    return dataset.map(lambda sample: {"id": int(sample["__key__"])})


def wds_plain(ctx):
    return _torch(ctx, _tars(ctx))


def wds_unchecked(ctx):
    return _torch(ctx, _tars(ctx, empty_check=False))


def wds_by_node(ctx):
    return _torch(ctx, _tars(ctx, nodesplitter=wds.split_by_node))


def wds_unsplit(ctx):
    return _torch(ctx, _tars(ctx, nodesplitter=None))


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
