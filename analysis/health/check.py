"""One line of `feedbench doctor`'s answer."""

from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["pass", "warn", "fail", "skip"]
    message: str
    remedy: str | None = None
    node: str | None = None  # on a cluster

    def __str__(self) -> str:
        return " ".join(filter(None, [self.message, self.remedy]))


@dataclass(frozen=True)
class Health:
    checks: list[Check]

    @property
    def fit(self) -> bool:
        return all(check.status != "fail" for check in self.checks)

    def as_json(self) -> dict[str, Any]:
        return {"fit": self.fit, "checks": [asdict(check) for check in self.checks]}
