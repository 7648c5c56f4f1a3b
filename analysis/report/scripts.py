"""A script that builds a cell's loader in its library's own terms."""

from typing import Any

from feedbench.actors.contracts.record import DatasetInfo
from feedbench.actors.contracts.trial import Cell

_HEAD = '''\
"""Run it as it is, or under torchrun for {ranks} rank(s)."""

import os
{imports}
from torch.utils.data import default_collate

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def transform(sample):
    return sample  # your own work on one sample goes here


def collate(samples):
    return default_collate([transform(sample) for sample in samples])


def make_loader():
{body}


if __name__ == "__main__":
    loader = make_loader()
    for epoch in range(2):
{set_epoch}        print(f"epoch {{epoch}}: {{sum(1 for batch in {batches})}} batches")
'''

_DATALOADER = "from torch.utils.data import DataLoader"
_PARQUET = 'load_dataset("parquet", data_files=[f{files} for n in range({shards})], split="train"{more})'
_UNLOCKED = """\
class Local(StreamingDataset):  # spares the file lock that its prefetch thread takes for each sample
    def prepare_shard(self, shard_id, blocking=True):
        if self._shard_states[shard_id] != _ShardState.LOCAL:
            super().prepare_shard(shard_id, blocking)

"""


def _call(function: str, *arguments: str, **settings: Any) -> str:
    named = (f"{name}={value!r}" for name, value in settings.items() if value is not None)
    return f"{function}({', '.join([*arguments, *named])})"


def _files(folder: str, ending: str) -> str:
    """The source of an f-string. The folder's name stays text, whatever it holds."""
    return repr(folder.replace("{", "{{").replace("}", "}}") + "/shard-{n:06d}." + ending)


def script(cell: Cell, data: DatasetInfo, shuffle: bool, drop_last: bool, seed: int) -> str | None:
    """None for a user's own loader."""
    own = dict(cell.options)
    workers = {name: own.pop(name, None) for name in ("prefetch_factor", "persistent_workers")}
    torch = {"batch_size": cell.batch_size, "num_workers": cell.num_workers, **(workers if cell.num_workers else {})}
    dropping = torch | {"drop_last": drop_last or None}
    remote = "://" in data.folder
    parquet = {"files": _files(f"{data.folder}/parquet", "parquet"), "shards": data.shards}
    set_epoch, by_shard = "", False
    match cell.loader:
        case "webdataset":
            imports, by_shard = ["import webdataset as wds", _DATALOADER], True
            folder = f"{data.folder}/webdataset"
            lines = [f"shards = [f{_files(folder, 'tar')} for n in range({data.shards})]"]
            lines += ['shards = [f"pipe:aws s3 cp {shlex.quote(shard)} -" for shard in shards]'] * remote
            imports[:0] = ["import shlex"] * remote
            shards = {"shardshuffle": shuffle and data.shards, "empty_check": False}
            lines += [
                f"dataset = {_call('wds.WebDataset', 'shards', 'nodesplitter=wds.split_by_node', **shards)}",
                *[f"dataset = dataset.shuffle({own['shuffle_buffer']})"] * shuffle,
                f"return {_call('DataLoader', 'dataset.decode()', 'collate_fn=collate', **dropping)}",
            ]
        case "streaming":
            imports = ["import tempfile"] * remote + ["from streaming import StreamingDataLoader, StreamingDataset"]
            place = [f"remote={data.folder + '/mds'!r}", "local=f'{tempfile.gettempdir()}/mds'"]
            order = {"batch_size": cell.batch_size, "shuffle": shuffle, "shuffle_seed": seed}
            if not remote:
                place, own["cache_limit"] = [f"local={data.folder + '/mds'!r}"], None
            unlocked = own.pop("skip_local_lock", False) and not remote
            imports += ["from streaming.base.dataset import _ShardState"] * unlocked
            lines = [
                *_UNLOCKED.splitlines() * unlocked,
                f"dataset = {_call('Local' if unlocked else 'StreamingDataset', *place, **order, **own)}",
                *["dataset.streams[0]._downloader.clean_up()  # or forked workers share its connection"] * remote,
                f"return {_call('StreamingDataLoader', 'dataset', 'collate_fn=collate', **dropping)}",
            ]
        case "ray":
            imports = ["import ray.data", "from ray.data import DataContext, ExecutionResources"]
            cpus = cell.ranks * max(cell.num_workers, 1)
            reading = {
                "shuffle": "files" if shuffle else None,
                "override_num_blocks": own["override_num_blocks"] or min(data.shards, 2 * cpus),
            }
            batches = {
                "batch_size": cell.batch_size,
                "drop_last": drop_last,
                "prefetch_batches": own["prefetch_batches"],
            }
            batches["local_shuffle_buffer_size"] = own["local_shuffle_buffer_size"] if shuffle else None
            imports[:0] = ["import numpy as np"] * shuffle
            lines = [
                "context = DataContext.get_current()",
                "context.target_max_block_size = 16 << 20",
                f"context.use_datasource_v2 = {own['use_datasource_v2']}",
                f"context.execution_options.resource_limits = ExecutionResources.for_limits(cpu={cpus})",
                f"rows = {_call('ray.data.read_parquet', repr(data.folder + '/parquet'), **reading)}",
                *[
                    "rows = rows.map_batches(lambda t: t.take(np.random.permutation(len(t))), batch_size=None, "
                    "batch_format='pyarrow')"
                ]
                * shuffle,
                "# For several ranks, give each one of rows.streaming_split(ranks, equal=True), as Ray Train does.",
                f"return {_call('rows.map(transform).iter_batches', **batches)}",
            ]
        case "hf":
            imports = [
                "from datasets import load_dataset",
                "from datasets.distributed import split_dataset_by_node",
                _DATALOADER,
            ]
            set_epoch, by_shard = "loader.dataset.set_epoch(epoch)", True
            mixing = _call("dataset.shuffle", seed=seed, buffer_size=own["shuffle_buffer"], max_buffer_input_shards=1)
            lines = [
                f"dataset = {_PARQUET.format(**parquet, more=', streaming=True')}",
                *[f"dataset = {mixing}"] * shuffle,
                "dataset = split_dataset_by_node(dataset, RANK, WORLD_SIZE).with_format('torch')",
                f"return {_call('DataLoader', 'dataset', 'collate_fn=collate', **dropping)}",
            ]
        case "hf-map":
            imports, set_epoch = (
                ["from datasets import load_dataset", f"{_DATALOADER}, DistributedSampler"],
                "loader.sampler.set_epoch(epoch)",
            )
            lines = [
                f"dataset = {_PARQUET.format(**parquet, more='')}.with_format('torch')",
                f"sampler = {_call('DistributedSampler', 'dataset', 'WORLD_SIZE', 'RANK', shuffle=shuffle, seed=seed)}",
                f"return {_call('DataLoader', 'dataset', 'sampler=sampler', 'collate_fn=collate', **dropping)}",
            ]
        case "litdata":
            imports = ["from litdata import StreamingDataLoader, StreamingDataset"]
            arguments = (
                repr(f"{data.folder}/litdata"),
                f"drop_last={drop_last or 'WORLD_SIZE > 1'}",
            )
            torch |= {name: own.pop(name, None) for name in ("backend", "shm_coalesce_threshold_bytes")}
            blocks = own.pop("token_loader", False) and cell.dataset == "tokens"
            lines = [
                *["# Measured with item_loader=TokensLoader(block_size), which needs chunks of bare tokens."] * blocks,
                f"dataset = {_call('StreamingDataset', *arguments, shuffle=shuffle, seed=seed, **own)}",
                f"return {_call('StreamingDataLoader', 'dataset', 'collate_fn=collate', **torch)}",
            ]
        case "arrow":
            imports = ["from feedbench import ArrowLoader"]
            place = [repr(f"{data.folder}/arrow"), "rank=RANK, world_size=WORLD_SIZE", "transform=transform"]
            lines = [
                "# Here the transform is given a whole batch's columns.",
                f"return {_call('ArrowLoader', *place, shuffle=shuffle, seed=seed, **dropping)}",
            ]
        case _:
            return None
    batches_of = "loader"
    if by_shard and cell.ranks > 1:  # whole shards leave the ranks unequal, and DDP would hang
        fewest = data.shards // cell.ranks * (data.samples // data.shards) // cell.batch_size
        imports.insert(0, "from itertools import islice")
        batches_of = f"islice(loader, {max(fewest - cell.num_workers * drop_last, 1)})"
    return _HEAD.format(
        ranks=cell.ranks,
        imports="\n".join(imports),
        body="\n".join(f"    {line}".rstrip() for line in lines),
        set_epoch=f"        {set_epoch}\n" * bool(set_epoch),
        batches=batches_of,
    )
