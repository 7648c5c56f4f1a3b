"""`run`, `audit` and `tune`: plan, keep the record, run the trials, and give back the results."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any

from feedbench.actors.compat import ray as ray_compat
from feedbench.actors.contracts import storage
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.job import Command, Job
from feedbench.actors.contracts.manifest import Prepared
from feedbench.actors.contracts.record import (
    DatasetInfo,
    Hardware,
    RunRecord,
    load_trial,
    save_trial,
    script_name,
)
from feedbench.actors.contracts.script import ScriptLoader
from feedbench.actors.contracts.secrets import redact
from feedbench.actors.contracts.trial import Cell, TrialSpec
from feedbench.actors.loaders import BUILT_IN
from feedbench.actors.metrics.versions import versions
from feedbench.analysis.results import Results
from feedbench.analysis.stats.trials import TrialSummary, summarise
from feedbench.analysis.stats.unfinished import CommonCause
from feedbench.analysis.text import count, listed
from feedbench.orchestrator.cluster import capacity, connection
from feedbench.orchestrator.config.paths import lasting
from feedbench.orchestrator.config.prepare_job import PrepareJob
from feedbench.orchestrator.console import note, say
from feedbench.orchestrator.plan import in_place
from feedbench.orchestrator.plan.plan import Plan
from feedbench.orchestrator.prepare import task_runner
from feedbench.orchestrator.prepare.driver import prepare
from feedbench.orchestrator.sweep import own_data, run_folder
from feedbench.orchestrator.sweep.data_guard import DataGuard
from feedbench.orchestrator.sweep.layout_samples import LayoutSamples, worth_other_layouts
from feedbench.orchestrator.sweep.local_ranks import LocalRanks, local_ranks
from feedbench.orchestrator.sweep.resuming import run_to_resume, variables_to_resume
from feedbench.orchestrator.sweep.schedule import Scheduler
from feedbench.orchestrator.sweep.scripts import script
from feedbench.orchestrator.sweep.stopping import Interrupted, sigterm_as_ctrl_c

_REJOIN_SECONDS = 60  # for a lost node's successor, where no autoscaler will start one
_PRELOAD = (  # what the sweep's own actors and tasks import
    "ray.train.v2.api.data_parallel_trainer",
    "feedbench.actors.metrics.facts",
    "feedbench.actors.metrics.sampler",
    "feedbench.actors.runtime.train_worker",
    "feedbench.orchestrator.sweep.trainable",
    *task_runner.PRELOAD,
)


@contextmanager
def planned(
    job: Job, command: Command, own_samples: int | None = None, script: ScriptLoader | None = None
) -> Iterator[Plan]:
    """A cluster must be joined to see what it has. An embedded Ray is not started for that."""
    shards = in_place.look(job, command)
    with ExitStack() as stack:
        if command == "audit" or connection.is_embedded():
            yield Plan(job, command, capacity.this_machine(), own_samples, script, shards)
        else:
            smallest = job.model_copy(update={"ranks": [1], "num_workers": [0]})
            Plan(smallest, command, capacity.this_machine(), own_samples, None, shards)
            stack.enter_context(connection.connect())
            yield Plan(job, command, capacity.of_cluster(job.nodes, job.gpus_per_node), own_samples, script, shards)


def execute(job: Job, command: Command) -> Results:
    with ExitStack() as stack:
        return execute_within(stack, job, command, "call it again with resume=True")


def execute_within(stack: ExitStack, job: Job, command: Command, resume_command: str) -> Results:
    """The report is written, and the cluster let go, as the stack closes.

    So the caller can show the results first: `ray job stop` leaves three seconds for all of it.
    """
    run, began, preload = None, time.monotonic(), () if command == "audit" else _PRELOAD
    try:
        stack.enter_context(sigterm_as_ctrl_c())
        output_dir = lasting(job.output_dir)
        samples, script_loader, ranks, for_ranks = None, None, None, stack.enter_context(ExitStack())
        if asking := own_data.plan_to_ask(job):
            if asking.needs_ray():
                stack.enter_context(connection.connect(preload))
                for_ranks = stack.enter_context(ExitStack())  # so that they end before Ray does
            ranks = for_ranks.enter_context(_local_ranks(asking))
            samples, script_loader = own_data.ask(job, asking, ranks)
        if command != "audit":
            for_ranks.close()
        plan = stack.enter_context(planned(job, command, samples, script_loader))
        earlier = run_to_resume(plan, output_dir) if job.resume else None
        run_folder.check_writable(output_dir)
        if _lacks_sample(plan) or (command == "audit" and plan.needs_ray()):
            stack.enter_context(connection.connect(preload))
            plan = _with_sample(plan)
        plan = _with_layouts(plan, stack, began)
        run = Run(plan, output_dir, earlier, DataGuard(plan, stack), resume_command)
        if plan.is_audit and run.left():
            with for_ranks:
                run.audit(ranks or for_ranks.enter_context(_local_ranks(plan)))
        elif not plan.is_audit and (run.left() or not plan.job.repeats):
            run.measure(stack, began)
        run.rule_out_the_data()
    except KeyboardInterrupt:
        raise Interrupted(run.finish(stack) if run and run.record else None) from None
    return run.finish(stack)


def _local_ranks(plan: Plan) -> AbstractContextManager[LocalRanks]:
    environment = dict(connection.STAY_ON_THIS_MACHINE) if connection.is_embedded() else {}
    if plan.needs_ray():
        environment |= connection.for_ranks()
    return local_ranks(plan.preload(on_gpu=False), environment)


def _lacks_sample(plan: Plan) -> list[str]:
    def lacks(name: str, data: Any) -> bool:
        return not data or (data.manifest.built_in_sample and not set(plan.formats(name)) <= set(data.manifest.formats))

    return [name for name, data in plan.data.items() if plan.datasets and lacks(name, data)]


def _with_sample(plan: Plan) -> Plan:
    for name in _lacks_sample(plan):
        assert plan.datasets
        settings = {"name": name, "formats": plan.formats(name), "output_dir": plan.datasets.folder}
        made = data.manifest.settings if (data := plan.data[name]) else {}
        settings["modality"] = data.manifest.modality if data else name
        prepare(PrepareJob.build(made | settings), use_sample=True)
    return plan.again()


def _with_layouts(plan: Plan, stack: ExitStack, began: float) -> Plan:
    if not (names := worth_other_layouts(plan)):
        return plan
    samples = LayoutSamples(plan, stack, began)
    stack.enter_context(connection.connect(_PRELOAD))
    plan = plan.again({own: sample for name in names for own, sample in samples.of(name)})
    for message in samples.notes:
        plan.note(message)
    return plan


class Run:
    def __init__(
        self, plan: Plan, output_dir: str, earlier: RunRecord | None, guard: DataGuard, resume_command: str
    ) -> None:
        self.plan, self._output_dir, self.record = plan, output_dir, earlier
        self._name = earlier.name if earlier else run_folder.new_name()
        self.folder = f"{output_dir}/runs/{self._name}"
        recorded = run_folder.load_trials(self.folder) if earlier else []
        self.trials = [trial for trial in recorded if not trial.unfinished]
        lost = [(trial.cell, trial.repeat) for trial in recorded if trial.unfinished and not trial.probe]
        self._planned = plan.order() + [(cell, repeat) for cell, repeat in lost if repeat >= (plan.job.repeats or 1)]
        self._files = set(storage.children(self.folder) if earlier else ())
        self.on_gpu = False
        self.stopped = False  # for a cause that further trials would meet too
        self._guard, self._resume_command = guard, resume_command
        self._common_cause = CommonCause(plan.cells)
        self._earlier_trials = len(self.trials)
        self._live: Any = None
        self._total: int | None = len(self._planned) if plan.job.repeats and plan.command != "tune" else None
        if earlier:
            done = (
                f"{self._repeats_done()} of {count(self._total, 'trial')}"
                if self._total
                else count(len(self.trials), "trial")
            )
            say(f"Resuming {self.folder}: {done} {'is' if done == '1 trial' else 'are'} done.")
            judging = {
                name: getattr(plan.job, name) for name in ("min_shuffle_score", "stored_shuffled", "time_budget")
            }
            self.record = earlier.model_copy(update={"job": earlier.job | judging})
            if self.record != earlier:
                run_folder.save_run(self.folder, self.record)

    def _repeats_done(self) -> int:
        return sum(not trial.probe for trial in self.trials)

    def left(self) -> list[tuple[Cell, int]]:
        done = {(trial.cell.name, trial.repeat) for trial in self.trials if not trial.probe}
        return [(cell, repeat) for cell, repeat in self._planned if (cell.name, repeat) not in done]

    def _specs(self) -> list[TrialSpec]:
        return [self.plan.spec(cell, repeat, self.on_gpu) for cell, repeat in self.left()]

    def _open(self, hardware: list[Hardware]) -> None:
        plan = self.plan
        prepared = {name: data for name, data in plan.data.items() if data}
        if any(data.manifest.built_in_sample for data in prepared.values()):
            plan.note("The data is the built-in generated sample, not yours. See feedbench prepare --input.")
        if plan.step.has_model and not self.on_gpu and not plan.job.model:
            full = listed(dict.fromkeys(kind.model for kind in plan.modalities.values()))
            plan.note(
                f"There is no GPU, so a tiny model stands in for {full}. Use --step sleep:MS to imitate your GPU."
            )
        if plan.job.profile and not plan.is_audit:
            plan.note("The profiler ran in each cell's first repeat, and slowed it.")
        for message in () if plan.is_audit else plan.notes:  # an audit's results follow in seconds, with these
            note(message)
        if not self.record:
            self.record = RunRecord(
                name=self._name,
                command=plan.command,
                timestamp=datetime.now(UTC).isoformat(timespec="seconds"),
                job=plan.settings(),
                job_digest=plan.digest(),
                versions=versions(),
                hardware=hardware,
                datasets={name: self._described(name, data) for name, data in prepared.items()},
                cells=plan.cells,
                repeats=plan.job.repeats or 1,
                notes=list(map(redact, plan.notes)),
                script=plan.script_loader,
                resume_command=None if plan.command == "tune" else self._resume_command,
                resume_variables=variables_to_resume(),
            )
            run_folder.save_run(self.folder, self.record)

    def _described(self, name: str, data: Prepared) -> DatasetInfo:
        info = DatasetInfo.of(data, asdict(self.plan.sharding) if self.plan.sharding else None)
        if sample := self.plan.layouts.get(name):
            return info.model_copy(
                update={"sample_of": sample.of, "prepare_command": redact(sample.command), "is_part_of_unknown": False}
            )
        return info

    def _script(self, cell: Cell) -> str:
        """That of a layout's sample reads the whole, once that is prepared."""
        spec = self.plan.spec(cell, 0, self.on_gpu)
        if sample := self.plan.layouts.get(cell.dataset):
            spec = spec.model_copy(update={"data": sample.data.model_copy(update={"folder": sample.folder})})
        return script(spec)

    def audit(self, ranks: LocalRanks) -> None:
        self._open([])
        for spec in self._specs():
            save_trial(self.folder, record := ranks.run(spec))
            self._add(summarise(record))
            if self.stopped:
                break

    def measure(self, stack: ExitStack, began: float) -> None:
        if not self.record:
            say(self.plan.pace.in_words)
        stack.enter_context(connection.connect(_PRELOAD))
        from feedbench.actors.runtime.trial_task import SweepContext
        from feedbench.orchestrator.cluster.node_pool import NodePool
        from feedbench.orchestrator.sweep.live import Live

        plan, job = self.plan, self.plan.job
        shapes = [(cell.ranks, plan.capacity.nodes_for(cell.ranks)) for cell, _ in self.left() or self._planned]
        nodes = [needed for _, needed in shapes]
        paths = [f"{self._output_dir}/runs", *(data.a_file for data in plan.data.values() if data)]
        if storage.is_remote(self._output_dir):  # an object store has no empty folders
            del paths[0]
        scratch = stack.enter_context(connection.scratch_folder())
        pool = NodePool(plan.capacity, sum(nodes), paths + plan.files_of_users(), scratch)
        stack.callback(pool.close)
        if connection.is_embedded():
            ray_compat.start_trains_coordinator()
        pool.gather(max(nodes), job.node_timeout)
        hardware = list(pool.hardware.values())
        for message in pool.notes:
            plan.note(message)
        self.on_gpu = bool(plan.capacity.gpus and hardware[0].has_cuda)
        if plan.capacity.gpus and not self.on_gpu:
            plan.note("Ray lists GPUs on the nodes, but they have no NVIDIA driver, so the ranks ran on their CPUs.")
        pool.start(max(ranks // needed for ranks, needed in shapes), plan.preload(self.on_gpu))
        self._open(hardware)
        pool.let_workers_start()
        from feedbench.orchestrator.sweep.tune import sweep

        if connection.is_embedded() and plan.needs_ray():
            ray_compat.start_datas_statistics()
        assert self.record
        scheduler = Scheduler(plan, self.record, self.trials, self.on_gpu, began)
        patience = job.node_timeout if plan.capacity.autoscales or job.given("node_timeout") else _REJOIN_SECONDS
        self._live = Live(
            pool, job, self._name, len(nodes) if self._total else None, None if job.repeats else scheduler.seconds_left
        )
        with self._live:
            schedule = scheduler.rounds([] if plan.command == "tune" else self._specs())
            stack.callback(self._try_writing, run_folder.keep_experiment, experiment := f"{scratch}/tune", self.folder)
            sweep(
                schedule,
                SweepContext(pool.broker, pool.reserver, patience),
                min(plan.at_once, len(nodes)),
                self,
                experiment,
            )

    def started(self, spec: TrialSpec) -> None:
        self._live.specs[spec.name] = spec

    def ended(self, trial: TrialSummary) -> TrialSummary:
        self._live.end(trial)
        trial = self._add(trial)
        cause = not trial.probe and self._common_cause.add(trial)
        if cause and not self.stopped and len(self.trials) != self._total:
            self.stopped = True
            say(f"Stopping: {len(self._common_cause.failures)} trials in a row failed alike, on every setting.", "red")
            for failed in self._common_cause.failures:
                self._excuse(failed, failed.error or cause)
        return trial

    def _add(self, trial: TrialSummary) -> TrialSummary:
        self.trials.append(trial)
        if trial.cell.loader in BUILT_IN and (name := script_name(trial.cell)) not in self._files:
            with suppress(OSError, UsageError):  # the trial's record has met the same fault, and says so
                storage.write(f"{self.folder}/{name}", self._script(trial.cell))
                self._files.add(name)
        if cause := self._guard.replaced(trial.cell.dataset):
            self.stopped, trial = True, self._excuse(trial, cause)
        speed = trial.figures.get("samples_per_sec")
        outcome = f"failed: {trial.error}" if trial.error else f"{speed:,.0f} samples/s, " if speed else ""
        outcome += "" if trial.error else f"audit {trial.audit.verdict}"
        progress = f"{self._repeats_done()}/{self._total}" if self._total else str(self._repeats_done())
        if trial.probe:
            progress = "whole epoch" if trial.probe == "audit" else "shared transform"
        if trial.probe == "audit" and not trial.has_whole_epoch and not trial.error:
            outcome = "stopped, since it could not end in the time that is left"
        times = "; ".join(filter(None, [f"{trial.seconds:.1f} s", self._live and self._live.eta()]))
        say(f"[{progress}] {trial.cell.name}: {outcome} ({times})", "red" if trial.error else None)
        return trial

    def rule_out_the_data(self) -> None:
        if not any(self._guard.replaced(name) for name in self.plan.data):
            for trial, cause in self._guard.excuses(self.trials[self._earlier_trials :]):
                self._excuse(trial, cause)

    def _excuse(self, trial: TrialSummary, cause: str) -> TrialSummary:
        """What went wrong was not the cell's doing: the trial counts for nothing, and --resume runs it again."""
        verdict = {"error": redact(cause), "unfinished": True}
        with suppress(Exception):  # where the records are what is out of reach, the table still says it
            record = load_trial(self.folder, trial.name)
            save_trial(self.folder, record.model_copy(update=verdict))
        place = next(place for place, other in enumerate(self.trials) if other is trial)
        self.trials[place] = replace(trial, error=redact(cause), unfinished=True)
        return self.trials[place]

    def finish(self, stack: ExitStack) -> Results:
        assert self.record
        results = Results(self.folder, self.record, self.trials, self._files)
        stack.callback(self._try_writing, run_folder.write_derived, self._output_dir, results)
        return results

    def _try_writing(self, write: Callable[..., None], *arguments: Any) -> None:
        try:
            write(*arguments)
        except Exception as error:  # a full disk or a store that has gone must not cost the user the results too
            note(f"The report and the other derived files could not all be written to {self._output_dir}: {error}")
