"""A Hugging Face stream of 120 Parquet files, sharded down to 3: one of 4 workers has nothing to read.

    feedbench audit --loader examples/idle_worker.py:sharded examples/idle_worker.py:by_rows \
        --samples 96 --num-workers 4 --batch-size 8
"""

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import DataLoader

FILES, ROWS = 120, 32


def _stream(ctx):
    files = [f"{ctx.scratch}/part-{number:03d}.parquet" for number in range(FILES)]
    for number, file in enumerate(files):
        pq.write_table(pa.table({"id": range(number * ROWS, (number + 1) * ROWS)}), file)
    return datasets.Dataset.from_parquet(files, streaming=True, cache_dir=ctx.scratch)


def _loader(ctx, dataset):
    dataset = dataset.shuffle(seed=ctx.seed, max_buffer_input_shards=1)
    return DataLoader(dataset, batch_size=ctx.batch_size, num_workers=ctx.num_workers)


def sharded(ctx):
    """A fortieth of the data, taken as whole files."""
    return _loader(ctx, _stream(ctx).shard(num_shards=40, index=0))


def by_rows(ctx):
    """The same amount, taken from 12 files, so that every worker has some."""
    return _loader(ctx, _stream(ctx).shard(num_shards=10, index=0).filter(lambda row: row["id"] % 4 == 0))
