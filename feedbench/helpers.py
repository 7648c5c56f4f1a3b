"""What the built-in loaders are made with, for your own too. See docs/own-loaders.md.

Each name is imported when it is first used: Ray Data's tasks, for one, do without torch.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedbench.actors.compat import datasets as for_datasets
    from feedbench.actors.compat import litdata as for_litdata
    from feedbench.actors.compat import ray as for_ray
    from feedbench.actors.compat import streaming as for_streaming
    from feedbench.actors.contracts.s3 import access as s3_access
    from feedbench.actors.contracts.s3 import keys_for_other_processes
    from feedbench.actors.contracts.storage import is_remote, open_stream
    from feedbench.actors.in_place.opening import shards_in_place
    from feedbench.actors.loaders import numbering
    from feedbench.actors.loaders.arrow_loader.mapped import arrow_reader
    from feedbench.actors.loaders.common import (
        ByShard,
        RandomBatches,
        padded_or_dropped,
        pinned,
        rank_share,
        tar_decoder,
        unchanged,
        worker_settings,
    )
    from feedbench.actors.loaders.partition import ShardRange
    from feedbench.actors.loaders.records import arrays_of_records
    from feedbench.actors.loaders.standalone import loader_context, wait_for_ranks
    from feedbench.actors.measure.loop import set_epoch
    from feedbench.actors.modalities.pipeline import columns_of

_HOMES = {
    **{f"for_{library}": f"compat.{library}" for library in ("datasets", "litdata", "ray", "streaming")},
    "keys_for_other_processes": "contracts.s3:keys_for_other_processes",
    "s3_access": "contracts.s3:access",
    **{name: f"contracts.storage:{name}" for name in ("is_remote", "open_stream")},
    **{
        name: f"loaders.common:{name}"
        for name in (
            "ByShard",
            "RandomBatches",
            "pinned",
            "rank_share",
            "padded_or_dropped",
            "tar_decoder",
            "unchanged",
            "worker_settings",
        )
    },
    "arrow_reader": "loaders.arrow_loader.mapped:arrow_reader",
    "arrays_of_records": "loaders.records:arrays_of_records",
    "numbering": "loaders.numbering",
    "shards_in_place": "in_place.opening:shards_in_place",
    "ShardRange": "loaders.partition:ShardRange",
    **{name: f"loaders.standalone:{name}" for name in ("loader_context", "wait_for_ranks")},
    "set_epoch": "measure.loop:set_epoch",
    "columns_of": "modalities.pipeline:columns_of",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'feedbench.helpers' has no attribute {name!r}")
    return pkgutil.resolve_name(f"feedbench.actors.{_HOMES[name]}")
