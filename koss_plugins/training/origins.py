"""Drawing forecast origins from a panel, many to each scan."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins._shapes import Float, Int
from koss_plugins.layers.filters import Ahead
from koss_plugins.networks import Window

Part = Literal["earlier", "held out", "all"]

_STEPS_PER_ORIGIN = 6
_VALUES_PER_ORIGIN = 16  # of history that a draw may scan
_FEWEST_SCANS, _VALUES_PER_DRAW = 6, 2**17
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 0.3
_SETTLED, _SETTLED_CYCLES = 640, 3


class Panel(NamedTuple):
    """Whole training series that end together. In `series`, the future is as long as the past."""

    series: Window
    weight: Float[Tensor, "batch series time"] | None = None

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Panel":
        return Panel(self.series.map(change), None if self.weight is None else change(self.weight))

    def to(self, device: torch.device) -> "Panel":
        return self._map(lambda x: x.to(device))

    def apart(self) -> "Panel":
        """Each series as a batch row of its own."""
        return self._map(lambda x: x.flatten(0, 1)[:, None])

    def together(self) -> "Panel":
        """All series in one batch row."""
        return self._map(lambda x: x.flatten(0, 1)[None])

    def thinned(self, width: int | None, generator: torch.Generator) -> "Panel":
        """A random part of a large panel, in rows of `width` series: a draw reads every value."""
        batch, series, length = self.series.values.shape
        width = min(width or series, series)
        groups, device = series // width, self.series.values.device
        kept = max(math.ceil(4 * _FEWEST_SCANS / width), _VALUES_PER_DRAW // (width * length))
        if width == series and kept >= batch:
            return self
        chosen = torch.randperm(batch * groups, generator=generator)[:kept]
        order = (
            torch.randperm(series, generator=generator) if width < series else torch.arange(width)
        )
        members = order[: groups * width].view(groups, width)[chosen % groups]
        return self._map(lambda x: x[(chosen // groups)[:, None].to(device), members.to(device)])

    def weights(self) -> Float[Tensor, "batch series time"]:
        """How much each value counts as a target."""
        weight = 1.0 if self.weight is None else self.weight.nan_to_num()
        return torch.where(self.series.mask, weight, 0.0)

    def borders(
        self, horizon: int, held_out: int = 0
    ) -> tuple[Int[Tensor, " batch"], Tensor, Tensor]:
        """Where each series starts, where its held-out values start, and where they end.

        Without `held_out` their number suits the length of the series.
        """
        steps = torch.arange(1, 1 + self.series.mask.shape[-1], device=self.series.mask.device)
        start = self.series.mask.any(1).int().argmax(-1)
        end = ((self.weights() > 0).any(1) * steps).amax(-1).maximum(start)
        length = end - start
        count = torch.full_like(length, held_out) if held_out else _HELD_OUT_SHARE * length
        return start, end - count.clamp(min=horizon).minimum(_MOST_HELD_OUT * length).long(), end

    def windows(self, rows: Tensor, ends: Tensor, length: int, horizon: int) -> Window:
        """The `length` steps up to and including `ends`, of those rows."""

        def cut(x: Tensor | None, first: int, last: int, blank: float = torch.nan) -> Tensor | None:
            if x is None:
                return None
            steps = ends[:, None] + torch.arange(first, last + 1, device=ends.device)
            inside = steps.clamp(0, x.shape[-1] - 1)
            found = x.movedim(-1, 1)[rows[:, None], inside].movedim(1, -1)
            is_outside = (steps != inside).view(len(rows), *[1] * (x.ndim - 2), -1)
            return found.masked_fill(is_outside, blank)

        whole, first = self.series, 1 - length
        return Window(
            cut(whole.values, first, 0, 0),  # type: ignore[arg-type]
            cut(whole.mask, first, 0, False),  # type: ignore[arg-type]
            cut(whole.past, first, 0),
            cut(whole.future, first, horizon),
            None if whole.static is None else whole.static[rows],
            cut(whole.dt, first, 0),
            cut(whole.gain_lower, first, 0),
            cut(whole.gain_upper, first, 0),
            None if whole.dt_ahead is None else cut(whole.dt, 1, horizon),
        )


class Draw(NamedTuple):
    window: Window
    ahead: Ahead
    target: Float[Tensor, "batch*origins series steps"]
    """0 where it has no weight."""
    weight: Float[Tensor, "batch*origins series steps"]
    usual_change: Float[Tensor, "batch series 1"]
    """The mean size of a step in each whole series."""

    def per_origin(self, x: Float[Tensor, "batch ..."]) -> Float[Tensor, "batch*origins ..."]:
        return x.repeat_interleave(self.ahead.origins.shape[1], 0)


@dataclass(frozen=True, kw_only=True)
class Sampler:
    horizon: int
    lookback: int
    origins: int
    """In one draw, counted over all its series."""
    width: int | None = None
    """The most series that share a scan. None is all of a batch row."""
    held_out: int = 0
    """As for `Panel.borders`. Random groups of a panel's series must agree on it."""
    depth: float = 0.2
    """The newest share of a full window, in which origins have a history much like a forecast's."""
    warm_up: int | None = None
    """The steps of a long series before its first origin. None is a third of a window."""
    recency: float = 0.6
    """The exponent of a uniform draw of time. 1 favours no time, and less favours the newest."""
    shift: int = 0
    """The first steps of the horizon, which are never scored."""
    whole_horizon: bool = False
    """Whether the loss needs every step of a horizon, in order. Otherwise it gets a few."""
    stride: int = 1
    most_origins: int | None = None
    """Only so many of each series' newest origins are drawn."""
    least_observed: tuple[float, float] = (0.0, 0.0)
    """The shares of an origin's history and of its horizon that must be observed."""

    def shortened(self, periods: Sequence[int]) -> "Sampler":
        """Filters settle within this lookback, and shorter scans leave room for more series."""
        enough = max(_SETTLED, _SETTLED_CYCLES * max(periods, default=0))
        return replace(self, lookback=enough, depth=0.5) if enough < self.lookback else self

    def draw(self, panel: Panel, part: Part, generator: torch.Generator) -> Draw | None:
        """None if no series has a value to forecast in that part."""
        panel = panel.thinned(self.width, generator)
        start, border, end = panel.borders(self.horizon, self.held_out)
        limit = border if part == "earlier" else end
        length = min(self.lookback, max(1, int((limit - start).max()) - 1))
        last = limit - 2 - self.shift
        warm_up = min(length // 3, self.warm_up or length)
        first = start + ((limit - start) // 3).clamp(max=warm_up)
        if self.most_origins:
            first = first.maximum(end - self.horizon - 1 - (self.most_origins - 1) * self.stride)
        first = border - 1 if part == "held out" else first.minimum(last).maximum(start)
        room = (last - first + 1).clamp(min=0) * (first >= start)
        if not room.any():
            return None

        def uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=generator).to(room.device)

        reach = int(length * self.depth) if length == self.lookback else length - warm_up
        width = panel.series.values.shape[1]
        needed = int((room / (reach + 1)).ceil().sum())
        scans = max(_FEWEST_SCANS // width, self.origins * _VALUES_PER_ORIGIN // (length * width))
        scans = max(1, min(scans, needed, self.origins))
        odds, available = room.float().sqrt().cpu(), int((room > 0).sum())
        rows = torch.multinomial(odds, scans, scans > available, generator=generator).to(
            room.device
        )
        first, last, limit = first[rows], last[rows], limit[rows]
        ends = (first + reach + uniform(scans) ** self.recency * (last - first)).long()
        ends = ends.minimum(last)
        choices = (ends - first).clamp(max=reach)[:, None] + 1
        count = max(1, self.origins // (scans * width))
        origins = ends[:, None] - (choices * uniform(scans, count) ** (1 / self.recency)).long()
        off_stride = (origins + 1 - panel.series.values.shape[-1]) % self.stride
        origins = (origins - off_stride)[..., None]

        span = self.horizon - self.shift
        steps = torch.arange(span, device=room.device).expand(scans, count, -1)
        if span > _STEPS_PER_ORIGIN and not self.whole_horizon:
            known = (limit[:, None, None] - 1 - self.shift - origins).clamp(1, span)
            strata = steps[..., :_STEPS_PER_ORIGIN] + uniform(scans, count, _STEPS_PER_ORIGIN)
            steps = (known * strata / _STEPS_PER_ORIGIN).long().clamp(max=span - 1)
        steps = steps + 1 + self.shift

        def read(x: Float[Tensor, "batch series time"], at: Tensor) -> Tensor:
            found = x.mT[rows[:, None, None], at.clamp(0, x.shape[-1] - 1)]
            return found.flatten(0, 1).mT

        def per_origin(x: Tensor) -> Tensor:
            return x.flatten(0, 1)[:, None]

        window_start = ends[:, None, None] - length + 1
        seen = pad(panel.series.mask.cumsum(-1), (1, 0))
        before = read(seen, origins + 1) - read(seen, window_start.expand_as(origins))
        after = read(seen, origins + 1 + self.horizon) - read(seen, origins + 1)
        history = origins + 1 - window_start.maximum(start[rows, None, None])
        is_usable = (before > 0) & (before >= self.least_observed[0] * per_origin(history))
        is_usable &= after >= self.least_observed[1] * self.horizon
        is_inside = per_origin(origins + steps < limit[:, None, None])
        weight = read(panel.weights(), origins + steps) * is_usable * is_inside
        if not weight.any():
            return None
        target = torch.where(weight > 0, read(panel.series.values, origins + steps), 0)
        window = panel.windows(rows, ends, length, self.horizon)
        values, mask = (x[rows] for x in panel.series[:2])
        pairs = mask[..., 1:] & mask[..., :-1]
        changes = torch.where(pairs, values.diff(), 0).abs().sum(-1, keepdim=True)
        usual_change = changes / pairs.sum(-1, keepdim=True).clamp(min=1)
        return Draw(window, Ahead(origins - window_start, steps), target, weight, usual_change)
