"""Whether a job's loaders bring their own data, where the job does not say. Each is built once, to see."""

from contextlib import suppress

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.job import Job, label_of
from feedbench.actors.contracts.settings import DEFAULT_DATA_DIR
from feedbench.actors.loaders import BUILT_IN
from feedbench.actors.runtime.trial_runner import TrialRunner
from feedbench.orchestrator.cluster import capacity
from feedbench.orchestrator.plan import datasets
from feedbench.orchestrator.plan.plan import Plan
from feedbench.orchestrator.sweep.local_ranks import LocalRanks

_MOST_RANKS = _MOST_WORKERS = 2


def plan_to_ask(job: Job) -> Plan | None:
    """None where the job says which data it reads."""
    names_its_data = job.samples or job.dataset or job.data_dir != DEFAULT_DATA_DIR
    if names_its_data or not job.loader or any(label_of(each) in BUILT_IN for each in job.loader):
        return None
    shape = {
        "ranks": [min(max(job.ranks or [1]), _MOST_RANKS)],
        "num_workers": [min(max(job.num_workers or [_MOST_WORKERS]), _MOST_WORKERS)],
    }
    return Plan(job.model_copy(update=shape), "audit", capacity.this_machine(), own_samples=0)


def has_prepared(job: Job) -> bool:
    with suppress(UsageError):
        return any(datasets.find(job).chosen.values())
    return False


def own_samples(plan: Plan, ranks: LocalRanks) -> int | None:
    """How many samples their data has, or 0 if that is not seen. None if any of them reads prepared data."""
    most, could_read = 0, has_prepared(plan.job)
    for cell in {cell.loader: cell for cell in reversed(plan.cells)}.values():
        asked = TrialRunner(plan.spec(cell, 0, on_gpu=False).model_copy(update={"depth": "timed"}), ranks).ask()
        if asked.data or (asked.transform and not plan.transform) or (could_read and (asked.transform or asked.failed)):
            return None
        most = max(most, asked.samples)
    return most
