"""The range that a forecast stays in: as given, or as the data has kept it so far."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.periods import SavedIntegers
from koss_plugins.layers.time_axis import WHOLE, Timeline, Trail, lagged
from koss_plugins.networks.validation import check_number

type BoundsSetting = Literal["auto", "increasing"] | Sequence[float | None] | None

_FAR = 1e30
_NEVER = -1
_RARE = 0.005  # the chance of a breach within a horizon
_SHORTEST_HORIZON, _FEWEST_RISES = 10, 30


def check_bounds(bounds: BoundsSetting) -> None:
    if isinstance(bounds, tuple | list) and len(bounds) == 2:
        lower, upper = bounds
        if lower is not None:
            check_number("bounds[0]", lower, -math.inf, math.inf, "[)")
        if upper is not None:
            check_number("bounds[1]", upper, -math.inf if lower is None else lower, math.inf, "(]")
    elif not (bounds is None or (isinstance(bounds, str) and bounds in ("auto", "increasing"))):
        raise ValueError(
            "bounds must be 'auto', 'increasing', None, or a pair (lower, upper) of numbers or "
            f"None, got {bounds!r}"
        )


class Limits(NamedTuple):
    """Those of each forecast. Shapes are (..., 1, 1), before the steps and the outputs."""

    lower: Tensor
    upper: Tensor
    rises: Tensor | None = None
    """Where no step may lie below the one before."""

    def divided(self, scale: Tensor) -> "Limits":
        return self._replace(lower=self.lower / scale, upper=self.upper / scale)

    def clip(self, x: Float[Tensor, "*batch steps outputs"]) -> Tensor:
        """Sorting mends a path that falls, and never moves it further from one that doesn't."""
        x = x.maximum(self.lower.to(x)).minimum(self.upper.to(x))
        return x if self.rises is None else torch.where(self.rises, x.sort(-2).values, x)


def _patience(
    is_breach: Bool[Tensor, "rows time"], is_proof: Tensor, mask: Tensor, horizon: int, least: int
) -> int:
    """How many proofs without a breach it takes until a breach is rare, in the training part.

    That many further proofs, at `least`, must have been seen.
    """
    proofs = is_proof.cumsum(1)
    run = lagged(proofs - (proofs * is_breach).cummax(1).values, 1)
    steps, breaches, proofs = (
        run[x].bincount(minlength=run.shape[1] + 1).flip(0).cumsum(0).flip(0)
        for x in (mask, is_breach, is_proof)
    )
    holds = (breaches * max(horizon, _SHORTEST_HORIZON) <= _RARE * steps) & (proofs >= least)
    return int(holds.int().argmax()) if holds.any() else _NEVER


def _is_min_max_scaled(values: Float[Tensor, "rows time"], mask: Tensor) -> bool:
    """Such a scaler leaves no negative value either, but its 0 is only the least one so far."""
    zeros, tops = ((values == 0) & mask).sum(1), (values * mask).amax(1)
    is_scaled = ((tops - 1).abs() < 1e-5) & (zeros > 0) & (zeros <= 1 + mask.sum(1) // 100)
    return bool(is_scaled.float().mean() >= 0.3)


class Breaches(NamedTuple):
    """What a history has shown so far. A field is None where no bound depends on it."""

    negatives: Trail | None = None
    last: Trail | None = None
    moves: Trail | None = None
    """The number of falls, and of rises."""


def _changes(values: Tensor, mask: Tensor, time: Timeline) -> tuple[Trail, Tensor]:
    """The last observed value at each step, and how that has just changed."""
    last = time.held(values, mask)
    return last, (last.now - last.lagged()) * (time.total(mask).lagged() > 0)


class Bounds(nn.Module):
    """Under "auto", a history that was never negative stays so, and one that never fell doesn't.

    The training part decides how much of such a history it takes, so a few returns among sales
    don't lift the floor of every series, and a mild month doesn't put one under temperatures.
    """

    def __init__(self, setting: BoundsSetting) -> None:
        super().__init__()
        self.setting = setting
        self.patience = SavedIntegers((_NEVER, _NEVER))
        """The values that it takes to trust the sign, and the rises to trust the direction."""

    @property
    def is_nonnegative(self) -> bool:
        """Whether the training part was, but for rare exceptions."""
        return self.patience.values[0] == 0

    def calibrate(
        self, values: Float[Tensor, "rows time 1"], mask: Bool[Tensor, "rows time 1"], horizon: int
    ) -> None:
        change, x, seen = _changes(values, mask, WHOLE)[1][..., 0], values[..., 0], mask[..., 0]
        sign = _patience(seen & (x < 0), seen & (x >= 0), seen, horizon, 1)
        direction = _patience(change < 0, change > 0, seen, horizon, _FEWEST_RISES)
        self.patience.values = (_NEVER if _is_min_max_scaled(x, seen) else sign, direction)

    def _in_force(self) -> tuple[int, ...]:
        return self.patience.values if self.setting == "auto" else (_NEVER, _NEVER)

    def scan(
        self,
        values: Float[Tensor, "rows time 1"],
        mask: Bool[Tensor, "rows time 1"],
        time: Timeline,
    ) -> Breaches:
        sign, direction = self._in_force()
        negatives = None if sign == _NEVER else time.total(values < 0)
        if direction == _NEVER and self.setting != "increasing":
            return Breaches(negatives)
        last, change = _changes(values, mask, time)
        return Breaches(negatives, last, time.total(torch.cat([change < 0, change > 0], -1)))

    def forward(
        self, breaches: Breaches, count: Float[Tensor, "rows origins 1 1"], ahead: Ahead
    ) -> Limits:
        """`count` is the number of values up to each origin, in the precision of those values."""
        given = self.setting if isinstance(self.setting, tuple | list) else (None, None)
        lower, upper = (
            torch.full_like(count, far if x is None else min(max(x, -_FAR), _FAR))
            for x, far in zip(given, (-_FAR, _FAR), strict=True)
        )
        (sign, direction), (negatives, last, moves) = self._in_force(), breaches
        if negatives is not None:
            lower = torch.where((ahead.latest(negatives) == 0) & (count >= sign), 0, lower)
        if last is None or moves is None:
            return Limits(lower, upper)
        falls, rises = ahead.latest(moves).chunk(2, -1)
        rises = (((falls == 0) & (rises >= direction)) | (self.setting == "increasing")) & (
            count > 0
        )
        return Limits(torch.where(rises, ahead.latest(last), lower), upper, rises)
