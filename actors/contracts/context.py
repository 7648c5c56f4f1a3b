"""What a loader function is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from feedbench.actors.contracts import s3
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.manifest import Prepared

if TYPE_CHECKING:
    import torch

    from feedbench.transforms import Pipeline


@dataclass(frozen=True)
class LoaderContext:
    """A loader is a function of this, called on each rank, that returns an iterable of batches."""

    rank: int
    world_size: int
    batch_size: int
    num_workers: int
    seed: int
    shuffle: bool
    drop_last: bool
    device: "torch.device"
    options: dict[str, Any]
    transform: Callable[[Any], Any]
    collate: Callable[[list[Any]], Any]
    share: Callable[[Callable[[], Any]], Any]
    scratch: str  # a folder that this node's ranks share, removed after the trial
    pipeline: "Pipeline"  # the transform in all its forms
    node_ids: tuple[str, ...] = ()  # the Ray nodes that the trial has leased
    prepared: Prepared | None = None
    formats_read: set[str] = field(default_factory=set)  # the page cache is warmed or emptied for these

    @property
    def data(self) -> Prepared:
        if not self.prepared:
            raise UsageError(
                "this loader was taken to bring its own data, so there is no prepared data to read. "
                "Leave --samples out, and name the prepared data with --dataset."
            )
        return self.prepared

    def path(self, format: str) -> str:
        """The folder or URI of the prepared data in a format."""
        path = self.data.path(format)
        self.formats_read.add(format)
        if s3.is_s3(path):
            s3.access(path)  # once, and not in each forked worker
        return path

    def shards(self, format: str) -> list[str]:
        """That folder's shard files, in stored order."""
        self.path(format)
        return self.data.shards(format)
