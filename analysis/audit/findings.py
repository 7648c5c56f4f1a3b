"""What the audit found."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["warn", "fail"]
Verdict = Literal["pass", "warn", "fail", "unchecked"]


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Severity
    message: str

    def __str__(self) -> str:
        return f"{self.severity}  {self.kind}  {self.message}"


def worst_of_each_kind(findings: list[Finding]) -> list[Finding]:
    """Failures first, and of each kind the first that is as bad as any."""
    kept: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda finding: finding.severity != "fail"):
        kept.setdefault(finding.kind, finding)
    return list(kept.values())


def verdict_of(findings: list[Finding], has_ids: bool) -> Verdict:
    severities = {finding.severity for finding in findings}
    return "fail" if "fail" in severities else "warn" if severities else "pass" if has_ids else "unchecked"
