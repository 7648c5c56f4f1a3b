"""Whether a job's loaders bring their own data, where the job does not say. Each is built once, to see."""

from contextlib import suppress

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.job import Job, label_of
from feedbench.actors.contracts.script import ScriptLoader
from feedbench.actors.contracts.settings import DEFAULT_DATA_DIR
from feedbench.actors.loaders import BUILT_IN
from feedbench.actors.runtime.trial_runner import TrialRunner
from feedbench.orchestrator.cluster import capacity
from feedbench.orchestrator.console import say
from feedbench.orchestrator.plan import datasets
from feedbench.orchestrator.plan.plan import Plan
from feedbench.orchestrator.sweep.local_ranks import LocalRanks

_MOST_RANKS = _MOST_WORKERS = 2
_MOST_RANKS_OF_A_SCRIPT = 8


def plan_to_ask(job: Job) -> Plan | None:
    """None where the job says which data it reads."""
    if job.script:  # as many ranks as it will have, since a script may divide a batch among them
        shape = {"ranks": [min((job.ranks or [1])[0], _MOST_RANKS_OF_A_SCRIPT)], "num_workers": [0], "options": {}}
        alone = dict.fromkeys(("loader", "dataset", "transform", "collate", "padding", "input", "imitate_storage")) | {
            "all": False
        }
        return Plan(job.model_copy(update=shape | alone), "audit", capacity.this_machine(), own_samples=0)
    names_its_data = job.samples or job.dataset or job.input or job.imitate_storage or job.data_dir != DEFAULT_DATA_DIR
    if names_its_data or not job.loader or any(label_of(each) in BUILT_IN for each in job.loader):
        return None
    shape = {
        "ranks": [min(max(job.ranks or [1]), _MOST_RANKS)],
        "num_workers": [min(max(job.num_workers or [_MOST_WORKERS]), _MOST_WORKERS)],
    }
    return Plan(job.model_copy(update=shape | {"padding": None}), "audit", capacity.this_machine(), own_samples=0)


def has_prepared(job: Job) -> bool:
    with suppress(UsageError):
        return any(datasets.find(job).chosen.values())
    return False


def ask(job: Job, plan: Plan, ranks: LocalRanks) -> tuple[int | None, ScriptLoader | None]:
    """`plan` is the one to ask with. Returns `_own_samples`, and the loader of the job's script."""
    if not job.script:
        return _own_samples(plan, ranks), None
    say(f"Running {plan.script[plan.script[0] == '-m']} up to its first training batch, to see its loader.")
    asked = TrialRunner(plan.spec(plan.cells[0], 0, on_gpu=False).model_copy(update={"depth": "timed"}), ranks).ask()
    if not asked.script:
        raise UsageError(f"--script: {asked.error}")
    return None if reads_prepared(job) else asked.samples, asked.script


def reads_prepared(job: Job) -> bool:
    """Beside a script."""
    return bool(job.all or job.dataset or job.input or any(label_of(each) in BUILT_IN for each in job.loader or ()))


def _own_samples(plan: Plan, ranks: LocalRanks) -> int | None:
    """How many samples their data has, or 0 if that is not seen. None if any of them reads prepared data."""
    most, could_read = 0, has_prepared(plan.job)
    for cell in {cell.loader: cell for cell in reversed(plan.cells)}.values():
        asked = TrialRunner(plan.spec(cell, 0, on_gpu=False).model_copy(update={"depth": "timed"}), ranks).ask()
        if asked.data or (asked.transform and not plan.transform) or (could_read and (asked.transform or asked.failed)):
            return None
        most = max(most, asked.samples)
    return most
