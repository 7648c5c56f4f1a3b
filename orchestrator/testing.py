"""Auditing a loader from a user's own tests."""

import tempfile
from typing import Any

from feedbench.actors.contracts.errors import UsageError
from feedbench.actors.contracts.job import Job
from feedbench.analysis.audit.audit import Audit, audit
from feedbench.analysis.audit.findings import Finding, as_warnings, objections
from feedbench.analysis.text import count
from feedbench.orchestrator import api
from feedbench.orchestrator.console import note


class DeliveryError(AssertionError):
    """A loader failed its audit. `findings` has each problem's kind, severity, cause and message."""

    def __init__(self, problems: list[str], findings: list[Finding]) -> None:
        super().__init__("\n\n".join([f"the loader's audit found {count(len(problems), 'problem')}:", *problems]))
        self.findings = findings


def assert_delivery(loader: Any, samples: int | None = None, *, strict: bool = False, **settings: Any) -> list[Finding]:
    """Raise DeliveryError unless a loader delivers each sample once an epoch. Returns the warnings.

    `loader` is an iterable of batches, which is audited as it is, in this process; `epochs`, `id_key` and `shuffle`
    may be given. Or it is a function of `ctx`, or its name, which is audited in fresh processes with any settings of
    `feedbench audit`, such as `ranks`, `num_workers` and `check_resume`. `samples` is needed where the data set's
    length cannot be seen. With `strict`, undeclared warnings raise too, and so do checks that could not be made.
    """
    __tracebackhide__ = True
    errors: list[str] = []
    if isinstance(loader, str) or (callable(loader) and not hasattr(loader, "__iter__")):
        with tempfile.TemporaryDirectory(prefix="feedbench-") as scratch:
            results = api.audit(loader=loader, samples=samples, **{"output_dir": scratch} | settings).results
        findings = [finding for result in results for finding in result.findings]
        unmade = {kind: reason for result in results for kind, reason in result.unmade.items()}
        notes = [text for result in results for text in result.notes]
        errors = [
            f"{result.cell.name} failed: {result.error}\n{result.typical.log}" for result in results if result.error
        ]
    else:
        result = _audit_here(loader, samples, settings)
        findings, unmade, notes = result.findings, result.unmade, result.notes
    for text in dict.fromkeys(notes):
        note(text)
    problems = objections(findings, unmade) if strict else [each for each in findings if each.severity == "fail"]
    if errors or problems:
        raise DeliveryError(errors + list(map(str, problems)), findings + as_warnings(unmade))
    return findings + as_warnings(unmade)


def _audit_here(loader: Any, samples: int | None, settings: dict[str, Any]) -> Audit:
    from feedbench.actors.measure.in_process import record_here
    from feedbench.actors.probe.setup import length_of

    if others := settings.keys() - {"epochs", "id_key", "shuffle", "max_batches", "stored_shuffled"}:
        raise UsageError(f"{', '.join(sorted(others))} needs a function that builds the loader, not a finished loader.")
    job = Job.build({"samples": samples, "epochs": 1 if hasattr(loader, "__next__") else 2} | settings)
    rank = record_here(loader, samples, job.epochs or 1, job.id_key, job.max_batches)
    otherwise = None if rank.setup else length_of(getattr(loader, "dataset", None))
    return audit(
        [rank], samples, own_data=True, otherwise=otherwise, shuffle=job.shuffle, stored_shuffled=job.stored_shuffled
    )
