"""Reading (batch, time, ...) tensors at other steps.

A layer reaches earlier steps through a `Timeline` alone. So the same layer scans a whole series
here, and with a `Carry` takes up where an earlier stretch of it ended.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from koss_plugins._shapes import Bool, Float, Int
from koss_plugins.ops import Backend, GainNetwork, StateSpace, kalman_scan, linear_scan


def lagged(x: Float[Tensor, "batch time *channels"], lag: int) -> Tensor:
    """`x[t - lag]`, and 0 before the start."""
    lag = min(lag, x.shape[1])
    return pad(x, (*[0, 0] * (x.ndim - 2), lag, -lag))


def span(x: Float[Tensor, "batch time *channels"], first: int, steps: int) -> Tensor:
    """So many steps from `first`. A slice of them all would be one more node in an export."""
    return x if steps == x.shape[1] else x[:, first : first + steps]


def at(x: Float[Tensor, "batch time *channels"], steps: Int[Tensor, " batch *steps"]) -> Tensor:
    """`x[steps]` in each row, as (batch, *steps, *channels). A step outside gives the nearest."""
    rows = torch.arange(x.shape[0], device=x.device).view(-1, *[1] * (steps.ndim - 1))
    index = rows * x.shape[1] + steps.clamp(0, x.shape[1] - 1)
    return x.flatten(0, 1).index_select(0, index.flatten()).view(*steps.shape, *x.shape[2:])


class Trail(NamedTuple):
    """A signal over a stretch of time, and over the steps just before it if there were any."""

    now: Float[Tensor, "batch time *channels"]
    before: Float[Tensor, "batch reach *channels"] | None = None

    @property
    def reach(self) -> int:
        return 0 if self.before is None else self.before.shape[1]

    def whole(self) -> Float[Tensor, "batch reach+time *channels"]:
        if self.before is None:
            return self.now
        return torch.cat([self.before, self.now], 1) if self.now.shape[1] else self.before

    def lagged(self, lag: int = 1) -> Tensor:
        """At `t - lag`, and 0 before the start of the series."""
        if self.before is None:
            return lagged(self.now, lag)
        steps = self.now.shape[1]
        source = self.before if steps <= lag else self.whole()
        return span(source, self.reach - lag, steps)

    def nearest(self, steps: Int[Tensor, " batch *steps"]) -> Tensor:
        """As the function `at`, with steps that count from the start of the stretch."""
        return at(self.whole(), steps + self.reach if self.reach else steps)

    def at(self, steps: Int[Tensor, " batch *steps"]) -> Tensor:
        """The same, but 0 before the start of the series."""
        is_inside = steps >= -self.reach
        return self.nearest(steps) * is_inside.view(*steps.shape, *[1] * (self.now.ndim - 2))


class Timeline:
    """The time of series that start at step 0.

    Counts of steps stop at `longest`, so that no layer is told of a longer history than it was
    trained on. A `reach` is how far back the resulting trail will be read.
    """

    def __init__(self, backend: Backend = "auto", longest: int = 2**30) -> None:
        self.backend, self.longest = backend, longest

    def starts(self, mask: Bool[Tensor, "batch time"]) -> Int[Tensor, "batch 1"]:
        """The step at which each row's time starts: that of its first observation."""
        return (mask.cumsum(1) == 0).sum(1, keepdim=True)

    def since_start(self, steps: Int[Tensor, " batch *steps"]) -> Tensor:
        return steps

    def first(self, x: Float[Tensor, "batch time channels"]) -> Float[Tensor, "batch 1 channels"]:
        return x[:, :1]

    def keep(self, x: Tensor, reach: int = 1) -> Trail:
        return Trail(x)

    def scan(self, a: Tensor | None, b: Tensor, period: int = 1, reach: int = 1) -> Trail:
        """`h[t] = a[t] * h[t - period] + b[t]`. None stands for an `a` of 1."""
        return Trail(self._scanned(a, b, period, None))

    def total(self, x: Tensor, period: int = 1, reach: int = 1) -> Trail:
        """The sum so far, along each phase of the period."""
        return self.scan(None, x, period, reach)

    def held(self, x: Tensor, mask: Bool[Tensor, "batch time 1"]) -> Trail:
        """The last observed value at each step, to its last bit."""
        backend = self.backend
        self.backend = "auto" if backend == "fastest" else backend
        last, self.backend = self.scan((~mask).to(x), x * mask), backend
        return last

    def blocks(self, x: Tensor, size: int) -> Float[Tensor, "batch blocks size channels"]:
        """In blocks that count from the start of the series, filled up with zeros."""
        return _folded(x, size)

    def block_totals(self, sums: Float[Tensor, "batch blocks *channels"]) -> Tensor:
        return sums.cumsum(1)

    def of_last_block(
        self, x: Float[Tensor, "batch blocks channels"], size: int, steps: int
    ) -> Trail:
        """At each of the `steps`, the value of the last block that has ended, or else 0."""
        ended = (torch.arange(steps, device=x.device) + 1) // size
        return Trail(at(pad(x, (0, 0, 1, 0)), ended.expand(x.shape[0], -1)))

    def kalman_scan(
        self,
        x: Tensor,
        dx: Tensor,
        system: StateSpace,
        network: GainNetwork,
        dt: Tensor | None,
        segment_length: int,
    ) -> Tensor:
        return kalman_scan(
            x, dx, system, network, dt=dt, segment_length=segment_length, backend=self.backend
        )

    def _scanned(self, a: Tensor | None, b: Tensor, period: int, start: Tensor | None) -> Tensor:
        """`start` holds the `period` steps before the first."""
        steps = b.shape[1]
        if start is not None and steps <= period:
            start = span(start, 0, steps)
            return b + start if a is None else a * start + b
        if period > 1:
            a = _folded(a, period) if a is not None and a.ndim == b.ndim else a
            h = self._scanned(a, _folded(b, period), 1, None if start is None else start[:, None])
            return h.flatten(1, 2)[:, :steps]
        if a is None:
            return b.cumsum(1) if start is None else b.cumsum(1) + start
        return linear_scan(a, b, None if start is None else start[:, 0], backend=self.backend)


WHOLE = Timeline()


def _folded(x: Tensor, period: int) -> Float[Tensor, "batch cycles period channels"]:
    return pad(x, (0, 0, 0, -x.shape[1] % period)).unflatten(1, (-1, period))
