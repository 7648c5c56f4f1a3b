"""What a trial is asked to do."""

from typing import Any, Literal

from pydantic import Field

from feedbench.actors.contracts import storage
from feedbench.actors.contracts.base import Frozen
from feedbench.actors.contracts.fingerprint import Depth
from feedbench.actors.contracts.job import TrialSettings
from feedbench.actors.contracts.manifest import Prepared
from feedbench.actors.contracts.names import Padding
from feedbench.actors.contracts.reference import Reference
from feedbench.actors.contracts.secrets import redact, secret_arguments, secrets_in

# A trial beside a cell's repeats: a whole epoch's quick audit, or the shared transform in place of the user's.
Probe = Literal["audit", "shared"]


class Cell(Frozen):
    """One point of the grid."""

    name: str  # readable, safe as a file's name, and unique in its run
    loader: str
    dataset: str
    batch_size: int
    num_workers: int
    ranks: int
    options: dict[str, Any]
    storage: str | None = None  # the object store that is imitated, as MS:MBPS

    @property
    def data(self) -> tuple[str, str]:
        """Only cells that read the same data from the same storage are ranked together."""
        return self.dataset, self.storage or ""

    @property
    def is_built_in(self) -> bool:
        """A user's loader goes by file.py:fn or module:fn."""
        return ":" not in self.loader


def trial_name(cell: Cell, repeat: int, screening: bool, probe: Probe | None) -> str:
    return "-".join(filter(None, [cell.name, probe, "screen" if screening else f"r{repeat}"]))


class TrialSpec(TrialSettings):
    """One repeat of one cell: all that a rank needs to know."""

    cell: Cell
    options: dict[str, Any]  # the cell's, with the secrets that it hides
    repeat: int
    screening: bool = False
    probe: Probe | None = None
    window_seconds: float | None = None  # the least that it runs for, where `epochs` is None
    nodes: int = 1
    loader: Reference
    script: list[str] = Field(default_factory=list)  # with its arguments, where the loader is taken from one
    data: Prepared | None
    samples: int
    samples_are_known: bool = True  # or else that is a guess, or 0
    depth: Depth = "timed"
    whole_samples: int | None = None  # where `data` is only the first shards of the data set
    model: Reference | None = None
    needs_real_batch: bool = False  # to warm the model, where we cannot make up a batch of the right shape
    transform: Reference | None = None
    collate: Reference | None = None
    padding: Padding | None = None
    decode: bool = True
    max_seconds: float | None = None  # of an epoch, or of all of a quick audit
    cache: Literal["auto", "warm", "cold"] | None = None  # type: ignore[assignment]  # an audit leaves it alone
    count_downloads: bool = False
    formats: list[str] = Field(default_factory=list)  # that the loader may read
    data_bytes: int | None = None  # of the format that a built-in loader reads
    set_up_timeout: float = 900  # --stall-timeout is for the loader: our own work before it gets at least this long
    use_gpu: bool = False
    folder: str  # the driver's working folder
    python_path: list[str]

    @property
    def name(self) -> str:
        return trial_name(self.cell, self.repeat, self.screening, self.probe)

    @property
    def is_remote(self) -> bool:
        return bool(self.cell.storage or (self.data and storage.is_remote(self.data.folder)))

    def redact(self, text: str) -> str:
        """For all that a user's code prints or raises, before it is cut short."""
        return redact(text, secrets_in(self.options) + secret_arguments(self.script))
