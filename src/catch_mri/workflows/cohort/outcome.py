"""The brief result of one case, as the summary shows it and the resume cache stores it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from catch_mri.qc.results import Checks

Status = Literal["filled", "unchanged", "earlier run", "skipped", "pending", "failed"]


@dataclass(frozen=True, slots=True)
class Outcome:
    """Paths are relative to the output directory. A failed case may retain an earlier `output`."""

    name: str
    status: Status
    scan: str = ""
    masks: list[str] = field(default_factory=list)
    output: str = ""
    used_mask: str = ""
    given_volume_ml: float | None = None
    used_volume_ml: float | None = None
    checks: Checks | None = None
    warnings: list[str] = field(default_factory=list)
    error_message: str = ""
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def flags(self) -> list[str]:
        return list(self.checks.flags) if self.checks else []

    @property
    def verdict(self) -> str:
        if self.error_message:
            return "failed"
        if self.status == "skipped":
            return "skipped"
        return "doubtful" if self.flags else "warning" if self.warnings else "ok"
