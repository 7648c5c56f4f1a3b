"""Auditing a loader from a user's own tests."""

import tempfile
from typing import Any

from feedbench.actors.contracts.context import declaration_of
from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.job import Job
from feedbench.actors.contracts.record import RankRecord
from feedbench.analysis.audit.audit import audit
from feedbench.analysis.audit.findings import Finding
from feedbench.analysis.text import count
from feedbench.orchestrator import api


class DeliveryError(AssertionError):
    """A loader failed its audit. `findings` has each problem's kind, severity and message."""

    def __init__(self, problems: list[str], findings: list[Finding]) -> None:
        super().__init__("\n\n".join([f"the loader's audit found {count(len(problems), 'problem')}:", *problems]))
        self.findings = findings


def assert_delivery(loader: Any, samples: int | None = None, *, strict: bool = False, **settings: Any) -> list[Finding]:
    """Raise DeliveryError unless a loader delivers each of `samples` samples once an epoch. Returns the warnings.

    `loader` is an iterable of batches, which is audited as it is, in this process; `epochs`, `id_key` and `shuffle`
    may be given. Or it is a function of `ctx`, or its name, which is audited in fresh processes with any settings of
    `feedbench audit`, such as `ranks`, `num_workers` and `check_resume`. With `strict`, warnings raise too.
    """
    __tracebackhide__ = True
    errors: list[str] = []
    if isinstance(loader, str) or (callable(loader) and not hasattr(loader, "__iter__")):
        with tempfile.TemporaryDirectory(prefix="feedbench-") as scratch:
            results = api.audit(loader=loader, samples=samples, **{"output_dir": scratch} | settings).results
        findings = [finding for result in results for finding in result.findings]
        errors = [
            f"{result.cell.name} failed: {result.error}\n{result.typical.log}" for result in results if result.error
        ]
    else:
        findings = _audit_here(loader, samples, settings)
    if problems := errors + [str(finding) for finding in findings if strict or finding.severity == "fail"]:
        raise DeliveryError(problems, findings)
    return findings


def _audit_here(loader: Any, samples: int | None, settings: dict[str, Any]) -> list[Finding]:
    from feedbench.actors.measure.loop import Loop
    from feedbench.actors.probe.shard_count import count_shards

    if others := settings.keys() - {"epochs", "id_key", "shuffle", "max_batches"}:
        raise UsageError(f"{', '.join(sorted(others))} needs a function that builds the loader, not a finished loader.")
    try:
        samples = samples or len(loader.dataset)
    except (AttributeError, TypeError):
        raise UsageError("say how many samples the data set has: assert_delivery(loader, samples=N).") from None
    job = Job.build({"samples": samples, "epochs": 1 if hasattr(loader, "__next__") else 2} | settings)
    loop = Loop(job.id_key, samples)
    epochs = [loop.epoch(loader, number, job.max_batches) for number in range(job.epochs or 1)]
    shards = count_shards(loop.watch.dataset, ranks=1)
    rank = RankRecord(rank=0, node=0, declaration=declaration_of(loader), shards=shards, epochs=epochs)
    result = audit([rank], samples, own_data=True, shuffle=job.shuffle)
    if any(epoch.ids is None for epoch in epochs):
        message = "The batches have no ids, so only counts were checked. Give id_key, a key or a position in the batch."
        result.findings.append(Finding("unchecked", "warn", message))
    return result.findings
