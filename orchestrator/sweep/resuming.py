"""`--resume`: which run it finishes, and the command that does it."""

import os
import re
import shlex
import sys
from collections.abc import Sequence

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.record import RunRecord, load_run
from feedbench.actors.contracts.secrets import redact, secret_arguments
from feedbench.actors.metrics.versions import versions
from feedbench.analysis.text import listed
from feedbench.orchestrator.cluster import connection
from feedbench.orchestrator.config.paths import in_job_copy
from feedbench.orchestrator.plan.plan import Plan
from feedbench.orchestrator.plan.script import words_of
from feedbench.orchestrator.sweep import run_folder

_NEEDED_AGAIN = re.compile(r"(AWS|S3|FSSPEC)_.*(KEY|KEY_ID|TOKEN|URL|URL_S3|PROFILE|REGION|FILE)|HF_TOKEN|NCCL_.*")


def resume_command(words: Sequence[str], of_script: str | None = None) -> str:
    """The user's own command, which unlike the saved job has its secrets within reach."""
    program, script = ["feedbench"], sys.argv[0]
    if script.endswith(".py") and sys.argv[1:] in (list(words[1:]), list(words[2:])):  # as jobs/benchmark.py is
        program, words = ["python", script], sys.argv[1:]
    elif script.endswith("__main__.py"):
        program = ["python", "-m", "feedbench"]
    submit = ["ray", "job", "submit", "--working-dir", ".", "--"] if in_job_copy() else []
    hidden = secret_arguments(words_of(of_script)) if of_script else []
    kept = (redact(word, hidden) for word in words if word != "--resume")
    return redact(shlex.join([*submit, *program, *kept, "--resume"]))


def variables_to_resume() -> list[str]:
    """Their names alone. The command does not carry them, and without them it may reach another store."""
    ours = connection.STAY_ON_THIS_MACHINE if connection.is_embedded() else {}
    return sorted(filter(_NEEDED_AGAIN.fullmatch, os.environ.keys() - ours.keys()))


def run_to_resume(plan: Plan, output_dir: str) -> RunRecord:
    runs = [run for run in map(load_run, run_folder.runs_in(output_dir)) if run.command == plan.command]
    if not runs or plan.command == "tune":
        raise UsageError(f"--resume: {output_dir} holds no {'run or audit' if runs else plan.command} to resume.")
    settings = plan.settings()

    def changes(run: RunRecord) -> list[str]:
        keys = sorted((settings.keys() | run.job.keys()) - set(plan.job.tagged("incidental")))
        changed = [
            f"{key} was {run.job.get(key)} and is {settings.get(key)}"
            for key in keys
            if run.job.get(key) != settings.get(key)
        ]
        upgraded = [
            f"{name} was {run.versions.get(name)} and is {now}"
            for name, now in versions().items()
            if run.versions.get(name) != now and name != "system"
        ]
        return (
            changed
            or upgraded
            or (["the data, your code or the node's size has changed"] if run.job_digest != plan.digest() else [])
        )

    if found := next((run for run in reversed(runs) if not changes(run)), None):
        return found
    raise UsageError(
        f"--resume: the job has changed since the run {runs[-1].name}: {listed(changes(runs[-1]), 3)}. "
        "Give the same job, or leave --resume out to start a new run."
    )
