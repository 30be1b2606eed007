"""What `verify` found."""

from dataclasses import dataclass
from typing import NamedTuple


class Difference(NamedTuple):
    """How far one array is from PyTorch's, as a share of the largest magnitude in PyTorch's."""

    name: str
    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed

    @property
    def is_undecided(self) -> bool:
        """Whether PyTorch's own rounding is so large here that agreeing with it shows nothing."""
        return self.ok and self.allowed >= 1


@dataclass(frozen=True, repr=False)
class VerificationReport:
    """True, like `.ok`, if the converted module agrees with PyTorch. Print it for the details."""

    outputs: tuple[Difference, ...] = ()
    gradients: tuple[Difference, ...] = ()
    buffers: tuple[Difference, ...] = ()
    #: The path of the first layer that differs even when given PyTorch's inputs; "" is the top one.
    layer: str | None = None
    layer_type: str | None = None
    #: Why the module could not be converted or run.
    error: Exception | None = None

    @property
    def ok(self) -> bool:
        differences = (*self.outputs, *self.gradients, *self.buffers)
        return self.error is None and all(difference.ok for difference in differences)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.error is not None:
            return f"The module does not run in JAX. {type(self.error).__name__}: {self.error}"
        lines = [f"The converted module {'agrees with' if self.ok else 'differs from'} PyTorch."]
        undecided = []
        for kind in ("outputs", "gradients", "buffers"):
            undecided += [one.name for one in getattr(self, kind) if one.is_undecided]
            if differences := [one for one in getattr(self, kind) if not one.is_undecided]:
                worst = max(differences, key=lambda one: (not one.ok, one.error))
                good = sum(difference.ok for difference in differences)
                lines.append(
                    f"  {kind + ':':<11}{good} of {len(differences)} agree; the worst is "
                    f"`{worst.name}`, off by {worst.error:.1e} where {worst.allowed:.1e} is allowed"
                )
        if undecided:
            lines.append(
                f"Not judged: {len(undecided)}, such as `{undecided[0]}`, where PyTorch disagrees "
                "with itself in float64. Ties in a maximum do that; try a random input."
            )
        if self.layer is not None:
            where = f"`{self.layer}`" if self.layer else "the top module's own code"
            lines.append(f"The first layer that differs is {where} ({self.layer_type}).")
        return "\n".join(lines)
