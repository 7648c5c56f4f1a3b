"""`run`, `audit` and `tune`: plan, keep the record, run the trials, and give back the results."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from actors import workloads
from actors.contracts import storage
from actors.contracts.errors import UsageError
from actors.contracts.record import DatasetInfo, Hardware, RunRecord, TrialRecord, load_run, load_trial, save_trial
from actors.contracts.secrets import redact
from actors.contracts.trial import Cell, TrialSpec
from analysis.results import Results
from analysis.text import count, listed
from analysis.trials import Trial, summarise
from orchestrator import capacity, cluster, run_folder
from orchestrator.console import note, say
from orchestrator.job import Command, Job
from orchestrator.local_crew import local_crew
from orchestrator.plan import Plan
from orchestrator.prepare import prepare
from orchestrator.prepare_job import PrepareJob
from orchestrator.settings import lasting
from orchestrator.tuning import tuning_schedule

# What --resume lets change: none of it bears on a trial's numbers.
_INCIDENTAL = {"output_dir", "data_dir", "pushgateway", "stall_timeout", "node_timeout", "nodes", "strict"}


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, or a SIGTERM such as `ray job stop` sends. Carries the results of the trials that had finished."""

    def __init__(self, results: Results | None = None) -> None:
        super().__init__()
        self.results = results


@contextmanager
def planned(job: Job, command: Command) -> Iterator[Plan]:
    """A cluster must be joined to see what it has. An embedded Ray is not started for that."""
    with ExitStack() as stack:
        if command == "audit" or cluster.is_embedded():
            yield Plan(job, command, capacity.this_machine())
        else:
            Plan(job.model_copy(update={"ranks": [1], "num_workers": [0]}), command, capacity.this_machine())
            stack.enter_context(cluster.connect())
            yield Plan(job, command, capacity.of_cluster(job))


def execute(job: Job, command: Command) -> Results:
    run = None
    try:
        with _sigterm_as_ctrl_c(), planned(job, command) as plan, ExitStack() as stack:
            output_dir = lasting(job.output_dir)
            _refuse_damage(plan)
            earlier = _run_to_resume(plan, output_dir) if job.resume else None
            run_folder.check_writable(output_dir)
            if _lacks_sample(plan) or (command == "audit" and plan.needs_ray()):
                stack.enter_context(cluster.connect())
                plan = _with_sample(plan)
            run = Run(plan, output_dir, earlier)
            if run.left():
                run.audit() if plan.is_audit else run.measure(stack)
    except KeyboardInterrupt:
        raise Interrupted(run.finish() if run and run.trials else None) from None
    return run.finish()


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield


def _refuse_damage(plan: Plan) -> None:
    for data in filter(None, plan.data.values()):
        if damaged := sorted(data.damaged() & {*plan.formats(), "tokenizer"}):
            raise UsageError(f"files in {data.folder}/{damaged[0]} are gone or have changed size. Run prepare again.")


def _lacks_sample(plan: Plan) -> list[str]:
    def lacks(data: Any) -> bool:
        return not data or (data.manifest.built_in_sample and not set(plan.formats()) <= set(data.manifest.formats))

    return [name for name, data in plan.data.items() if plan.datasets and lacks(data)]


def _with_sample(plan: Plan) -> Plan:
    for name in _lacks_sample(plan):
        assert plan.datasets
        settings = {"modality": name, "formats": plan.formats(), "output_dir": plan.datasets.folder}
        made = data.manifest.settings if (data := plan.data[name]) else {}
        prepare(PrepareJob.build(made | settings), use_sample=True)
    return Plan(plan.job, plan.command, plan.capacity)


def _run_to_resume(plan: Plan, output_dir: str) -> RunRecord:
    runs = [run for run in map(load_run, run_folder.runs_in(output_dir)) if run.command == plan.command]
    if not runs or plan.command == "tune":
        raise UsageError(f"--resume: {output_dir} holds no {'run or audit' if runs else plan.command} to resume.")
    settings = plan.settings()

    def changes(run: RunRecord) -> list[str]:
        keys = sorted((settings.keys() | run.job.keys()) - _INCIDENTAL)
        changed = [
            f"{key} was {run.job.get(key)} and is {settings.get(key)}"
            for key in keys
            if run.job.get(key) != settings.get(key)
        ]
        versions = [
            f"{name} was {run.versions.get(name)} and is {now}"
            for name, now in run_folder.versions().items()
            if run.versions.get(name) != now and name != "system"
        ]
        return (
            changed
            or versions
            or ["the data, your code or the node's size has changed"] * (run.job_digest != plan.digest())
        )

    if found := next((run for run in reversed(runs) if not changes(run)), None):
        return found
    raise UsageError(
        f"--resume: the job has changed since the run {runs[-1].name}: {listed(changes(runs[-1]), 3)}. "
        "Give the same job, or leave --resume out to start a new run."
    )


class Run:
    def __init__(self, plan: Plan, output_dir: str, earlier: RunRecord | None) -> None:
        self.plan, self._output_dir, self._record = plan, output_dir, earlier
        self._name = earlier.name if earlier else run_folder.new_name()
        self.folder = f"{output_dir}/runs/{self._name}"
        self.trials = (
            [trial for trial in run_folder.load_trials(self.folder) if not trial.unfinished] if earlier else []
        )
        self.on_gpu = False
        self._total: int | None = len(plan.order()) if plan.command != "tune" else None
        if earlier:
            say(f"Resuming {self.folder}: {len(self.trials)} of {count(len(plan.order()), 'trial')} are done.")

    def left(self) -> list[tuple[Cell, int]]:
        done = {(trial.cell.name, trial.repeat) for trial in self.trials}
        return [(cell, repeat) for cell, repeat in self.plan.order() if (cell.name, repeat) not in done]

    def _specs(self) -> list[TrialSpec]:
        return [self.plan.spec(cell, repeat, self.on_gpu) for cell, repeat in self.left()]

    def _open(self, hardware: list[Hardware]) -> None:
        plan = self.plan
        prepared = {name: data for name, data in plan.data.items() if data}
        if any(data.manifest.built_in_sample for data in prepared.values()):
            plan.note("The data is the built-in generated sample, not yours. See feedbench prepare --input.")
        if plan.step.has_model and not self.on_gpu and not plan.job.model:
            full = listed(dict.fromkeys(model for name, model in workloads.FULL_MODELS.items() if name in plan.data))
            plan.note(
                f"There is no GPU, so a tiny model stands in for {full}. Use --step sleep:MS to imitate your GPU."
            )
        if plan.job.profile and not plan.is_audit:
            plan.note("The profiler ran in each cell's first repeat, and slowed it.")
        for message in plan.notes:
            note(message)
        if not self._record:
            self._record = RunRecord(
                name=self._name,
                command=plan.command,
                timestamp=datetime.now(UTC).isoformat(timespec="seconds"),
                job=plan.settings(),
                job_digest=plan.digest(),
                versions=run_folder.versions(),
                hardware=hardware,
                datasets={name: DatasetInfo.of(data) for name, data in prepared.items()},
                cells=plan.cells,
                repeats=plan.repeats,
                notes=list(map(redact, plan.notes)),
            )
            run_folder.save_run(self.folder, self._record)

    def audit(self) -> None:
        environment = dict(cluster.STAY_ON_THIS_MACHINE) if cluster.is_embedded() else {}
        if self.plan.needs_ray():
            environment |= cluster.for_ranks()
        with local_crew(self.plan.preload(on_gpu=False), environment) as crew:
            self._open([])
            for spec in self._specs():
                save_trial(self.folder, record := crew.run(spec))
                self._add(summarise(record))

    def measure(self, stack: ExitStack) -> None:
        stack.enter_context(cluster.connect())
        from actors.train.trial_task import Venue
        from orchestrator.live import Live
        from orchestrator.pool import Pool

        plan, job = self.plan, self.plan.job
        shapes = [(cell.ranks, plan.capacity.nodes_for(cell.ranks)) for cell, _ in self.left()]
        nodes = [needed for _, needed in shapes]
        paths = [f"{self._output_dir}/runs", *(f"{data.folder}/manifest.json" for data in plan.data.values() if data)]
        if storage.is_remote(self._output_dir):  # an object store has no empty folders
            del paths[0]
        scratch = stack.enter_context(cluster.scratch_folder())
        pool = Pool(plan.capacity, sum(nodes), paths + plan.files_of_users(), scratch)
        stack.callback(pool.close)
        pool.gather(max(nodes), job.node_timeout)
        hardware = list(pool.hardware.values())
        self.on_gpu = bool(plan.capacity.gpus and hardware[0].has_cuda)
        if plan.capacity.gpus and not self.on_gpu:
            plan.note("Ray lists GPUs on the nodes, but they have no NVIDIA driver, so the ranks ran on their CPUs.")
        pool.start(max(ranks // needed for ranks, needed in shapes), plan.preload(self.on_gpu))
        from orchestrator.sweep import sweep  # while the workers start

        self._open(hardware)
        at_once = max(min(plan.capacity.most_nodes // min(nodes), len(nodes)), 1)
        patience = job.node_timeout if plan.capacity.autoscales else min(job.node_timeout, 120)
        venue = Venue(pool.board, self.folder, patience, alone_on_machine=cluster.is_embedded())

        with Live(pool, job, self._name, len(nodes) if self._total else None) as live:

            def started(spec: TrialSpec) -> None:
                live.specs[spec.name] = spec

            def ended(spec: TrialSpec, unrecorded: str) -> Trial:
                del live.specs[spec.name]
                live.advance()
                return self._add(self._collect(spec, unrecorded))

            tunes = plan.command == "tune"
            schedule = tuning_schedule(plan, self.on_gpu, at_once) if tunes else _all_at_once(self._specs())
            sweep(schedule, venue, plan.data, at_once, started, ended)

    def _collect(self, spec: TrialSpec, unrecorded: str) -> Trial:
        try:
            if not unrecorded:
                return summarise(load_trial(self.folder, spec.name))
        except UsageError as error:
            unrecorded = str(error)
        record = TrialRecord.of(spec, 0, error=redact(f"its record could not be kept: {unrecorded}"), unfinished=True)
        with suppress(Exception):  # the same cause, most likely
            save_trial(self.folder, record)
        return summarise(record)

    def _add(self, trial: Trial) -> Trial:
        self.trials.append(trial)
        speed = trial.figures.get("samples_per_sec")
        outcome = f"failed: {trial.error}" if trial.error else f"{speed:,.0f} samples/s, " if speed else ""
        outcome += "" if trial.error else f"audit {trial.audit.verdict}"
        progress = f"{len(self.trials)}/{self._total}" if self._total else len(self.trials)
        say(f"[{progress}] {trial.cell.name}: {outcome} ({trial.seconds:.1f} s)", "red" if trial.error else None)
        return trial

    def finish(self) -> Results:
        assert self._record
        results = Results(self.folder, self._record, self.trials)
        try:
            run_folder.write_derived(self._output_dir, results)
        except Exception as error:  # a full disk or a store that has gone must not cost the user the table too
            note(f"The report and the per-epoch files could not be written to {self._output_dir}: {error}")
        return results


def _all_at_once(specs: list[TrialSpec]) -> Any:
    yield specs
