"""Shards as the libraries' own writers leave them, and loaders over them as their users write them."""

import io
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

SIZES = [37, 5, 58, 20]  # 120 in all


def picture(number):
    Image.new("RGB", (24, 16), (number, 0, 0)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def row(kind, number):
    """With an `id` that is no row number, and texts that come twice."""
    if kind == "images":
        return {"photo": picture(number), "label": number % 7}
    if kind == "tokens":
        return {"input_ids": np.arange(number, number + 16, dtype=np.int32)}
    if kind == "chat":
        return {"messages": [{"role": "user", "content": "word " * (number % 9 + 1)}]}
    return {"id": f"doc-{number % 50}", "content": "word " * (number % 9 + 1) * 2, "url": "a"}


def write(format, kind, folder, sizes=SIZES, compression=None):
    (folder := Path(folder)).mkdir(parents=True)
    firsts = np.cumsum([0, *sizes]).tolist()
    shards = [[row(kind, number) for number in range(*ends)] for ends in pairwise(firsts)]
    globals()[f"_{format}"](shards, folder, compression)
    return str(folder)


def _webdataset(shards, folder, compression):
    import webdataset

    names = {"photo": "jpg", "label": "cls", "input_ids": "npy"}
    for number, rows in enumerate(shards):
        with webdataset.TarWriter(str(folder / f"part {number}.tar{'.gz' if compression else ''}")) as tar:
            for at, each in enumerate(rows):
                members = {names[name]: value for name, value in each.items() if name in names}
                tar.write({"__key__": f"dir/k{at}"} | (members or {"json": each}))


def _parquet(shards, folder, compression):
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number, rows in enumerate(shards):
        pq.write_table(pa.Table.from_pylist(rows), folder / f"part-{number}.parquet", row_group_size=16)


def _arrow(shards, folder, compression):
    import datasets

    datasets.Dataset.from_list([each for rows in shards for each in rows]).save_to_disk(folder, num_shards=len(shards))


def _mds(shards, folder, compression):
    from streaming import MDSWriter

    kinds = {"photo": "jpeg", "label": "int", "input_ids": "bytes", "messages": "json"}
    columns = {name: kinds.get(name, "str") for name in shards[0][0]}
    with MDSWriter(out=str(folder), columns=columns, compression=compression, size_limit=4096) as writer:
        for each in (each for rows in shards for each in rows):
            changes = {"photo": lambda data: Image.open(io.BytesIO(data)), "input_ids": np.ndarray.tobytes}
            writer.write({name: changes.get(name, lambda v: v)(value) for name, value in each.items()})


def _litdata(shards, folder, compression):
    from litdata.streaming import Cache
    from litdata.streaming.item_loader import TokensLoader

    rows = [each for rows in shards for each in rows]
    has_blocks = "input_ids" in rows[0]
    cache = Cache(
        str(folder),
        chunk_size=16 * 40 if has_blocks else 40,
        compression=compression,
        item_loader=TokensLoader() if has_blocks else None,
    )
    for number, each in enumerate(rows):
        if "photo" in each:
            each = Image.open(io.BytesIO(each["photo"])), each["label"]
        cache[number] = torch.from_numpy(each["input_ids"]) if has_blocks else each
    cache.done()
    cache.merge()


def stock_webdataset(ctx):
    import webdataset

    samples = webdataset.WebDataset(
        ctx.shards("webdataset"), shardshuffle=False, nodesplitter=webdataset.split_by_node, empty_check=False
    )
    return DataLoader(samples.to_tuple("__key__", "__url__"), ctx.batch_size, num_workers=ctx.num_workers)


def stock_datasets(ctx):
    import datasets
    from datasets.distributed import split_dataset_by_node

    rows = datasets.Dataset.from_parquet(ctx.shards("parquet"), streaming=True, cache_dir=ctx.scratch)
    rows = split_dataset_by_node(rows, ctx.rank, ctx.world_size).map(ctx.transform, remove_columns=rows.column_names)
    return DataLoader(rows, ctx.batch_size, num_workers=ctx.num_workers, collate_fn=ctx.collate)


def packing(samples):
    return {"input_ids": torch.tensor([[token for sample in samples for token in sample["input_ids"]]])}
