"""What a user asks of verification, and what it found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class Verify:
    """How a build is checked. Give it as `verify=`, which also takes True, False or a dict of these fields.

    `inputs` are further sets of inputs to try, each in the form that the model is called with. With `rtol` or `atol`,
    every element must lie within `atol + rtol * abs(expected)` and no tolerance is measured. `generated=False` tries
    only the example and `inputs`. `conversions=False` skips the check of each node by itself.
    """

    inputs: tuple[Any, ...] = ()
    rtol: float | None = None
    atol: float | None = None
    generated: bool = True
    conversions: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.inputs, list | tuple):
            raise TypeError(f"verify inputs must be a list with one item for each call, not {type(self.inputs)}")
        object.__setattr__(self, "inputs", tuple(self.inputs))
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not (isinstance(value, int | float) and 0 <= value < float("inf")):
                raise ValueError(f"verify {name} must be a finite number, zero or more, not {value!r}")

    @staticmethod
    def of(setting: Any) -> Verify | None:
        """The meaning of a `verify=` setting; None stands for no verification."""
        if isinstance(setting, bool):
            return Verify() if setting else None
        if isinstance(setting, Verify):
            return setting
        known = [each.name for each in fields(Verify)]
        if isinstance(setting, Mapping) and set(setting) <= set(known):
            return Verify(**setting)
        raise ValueError(f"verify must be True, False, a Verify or a dict with keys from {known}, not {setting!r}")


@dataclass(frozen=True)
class Measurement:
    """The largest error in one tensor, the error allowed, and the source model's own error if that was measured."""

    name: str
    error: float
    allowed: float
    scale: float
    """The root mean square of the expected values."""
    source_error: float | None = None


@dataclass
class Attempt:
    """One set of inputs. `outcome` is "matches", "rounding" (right kernel by kernel) or "skipped"; `note` says why."""

    inputs: str
    shapes: dict[str, list[int]]
    outcome: str
    outputs: list[Measurement] = field(default_factory=list)
    note: str = ""


@dataclass
class Verification:
    """What was checked. `trace` has the error of each tensor inside the engine, in order, where that was measured."""

    passed: bool = False
    skipped: str = ""
    """Why nothing was checked."""
    reference: str = ""
    conversions: int = 0
    unchecked_conversions: list[str] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    trace: list[Measurement] = field(default_factory=list)
    seconds: float = 0.0
    """How long the build did nothing but check."""
    seconds_ahead: float = 0.0
    """How long the source also ran beside the compiler, at a low priority."""

    @property
    def max_error(self) -> float:
        return max((output.error for attempt in self.attempts for output in attempt.outputs), default=0.0)

    def __str__(self) -> str:
        if not self.passed:
            return f"not verified: {self.skipped}"
        took = f"{self.seconds:.1f} s" + f" and {self.seconds_ahead:.1f} s beside the compiler" * (
            self.seconds_ahead > 0
        )
        lines = [f"verified against {self.reference} in {took}, with {self.conversions} conversions"]
        if self.unchecked_conversions:
            lines.append(f"  checked only as part of the whole: {', '.join(self.unchecked_conversions)}")
        for attempt in self.attempts:
            worst = max(attempt.outputs, key=lambda output: output.error / (output.allowed or 1), default=None)
            size = f", largest error {worst.error:.3g} in {worst.name} (allowed {worst.allowed:.3g})" if worst else ""
            lines.append(f"  {attempt.inputs}: {attempt.outcome}{size}" + f"; {attempt.note}" * bool(attempt.note))
        return "\n".join(lines)
