"""What the audit found."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["warn", "fail"]
Verdict = Literal["pass", "warn", "fail", "unchecked"]
UNKNOWN = "unknown"


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Severity
    message: str
    cause: str = UNKNOWN  # named only where the record shows it
    declared: bool = False  # within what the loader says of itself

    def __str__(self) -> str:
        return f"{self.severity}  {self.label}  {self.message}"

    @property
    def label(self) -> str:
        return self.kind if self.cause == UNKNOWN else f"{self.kind} ({self.cause})"


def told_once(findings: list[Finding]) -> list[Finding]:
    """Failures first, and of each kind and each cause the first that is as bad as any."""
    kept: list[Finding] = []
    for finding in sorted(findings, key=lambda finding: (finding.severity != "fail", finding.declared)):
        if not any(other.kind == finding.kind or other.cause == finding.cause != UNKNOWN for other in kept):
            kept.append(finding)
    return kept


def verdict_of(findings: list[Finding], is_checked: bool) -> Verdict:
    severities = {finding.severity for finding in findings}
    return "fail" if "fail" in severities else "warn" if severities else "pass" if is_checked else "unchecked"


def as_warnings(unmade: dict[str, str]) -> list[Finding]:
    """`unmade` has the reason for each check that a verdict needs, or that was asked for, and that was not made."""
    by_reason = {reason: [kind for kind in unmade if unmade[kind] == reason] for reason in unmade.values()}
    return [
        Finding("unchecked", "warn", f"Not checked: {', '.join(kinds)} ({why}).") for why, kinds in by_reason.items()
    ]


def objections(findings: list[Finding], unmade: dict[str, str]) -> list[Finding]:
    """What fails a strict audit."""
    return [finding for finding in findings if not finding.declared] + as_warnings(unmade)
