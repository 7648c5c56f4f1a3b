"""100 samples, 4 workers, batch 4: len() says 25 batches, and 28 come, four of them with a single sample.

LitData did this in 2024 and has mended it. Any loader whose workers each batch their own samples still does.

    feedbench audit --loader examples/short_batches.py:each_worker_batches examples/short_batches.py:litdata_today \
        --samples 100 --num-workers 4 --batch-size 4
"""

import random

import litdata
from litdata.streaming.writer import BinaryWriter
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

SAMPLES = 100


class SplitByWorker(IterableDataset):
    def __len__(self):
        return SAMPLES

    def __iter__(self):
        worker = get_worker_info()
        mine = list(range(worker.id, SAMPLES, worker.num_workers) if worker else range(SAMPLES))
        random.shuffle(mine)
        return iter(mine)


def each_worker_batches(ctx):
    return DataLoader(SplitByWorker(), batch_size=ctx.batch_size, num_workers=ctx.num_workers)


def litdata_today(ctx):
    writer = BinaryWriter(ctx.scratch, chunk_size=25)
    for number in range(SAMPLES):
        writer[number] = number
    writer.done()
    writer.merge()
    dataset = litdata.StreamingDataset(ctx.scratch, shuffle=True)
    return litdata.StreamingDataLoader(dataset, batch_size=ctx.batch_size, num_workers=ctx.num_workers)
