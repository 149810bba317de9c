"""A window's series as rows that each start at their first observation.

Padding then changes nothing, and a batch of short series costs no more than its longest one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from koss_plugins._shapes import Bool, Float, Int
from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.mixing import Alignment, Pools
from koss_plugins.layers.time_axis import WHOLE, Timeline, at
from koss_plugins.networks.window import Window
from koss_plugins.ops import is_exporting


def for_each_series(ahead: Ahead, series: int) -> Ahead:
    origins, steps = (x[:, None].expand(-1, series, -1, -1).flatten(0, 1) for x in ahead[:2])
    return ahead._replace(origins=origins, steps=steps)


def is_recorded(x: Tensor) -> bool:
    """Whether a graph is being made, whose shapes may not depend on the data."""
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    return is_exporting() or torch.compiler.is_compiling() or is_captured


class Rows(NamedTuple):
    """Tensors are (batch * series, time, ...), and `future` and `dt` may run on past `values`."""

    start: Int[Tensor, "rows 1"]
    """The step of the window at which each row starts."""
    values: Float[Tensor, "rows time 1"]
    """The first value stands in for a missing one."""
    mask: Bool[Tensor, "rows time 1"]
    past: Float[Tensor, "rows time past_features"] | None
    future: Float[Tensor, "rows time+horizon future_features"] | None
    static: Float[Tensor, "rows static_features"] | None
    dt: Float[Tensor, "rows time+horizon 1"] | None
    gain_lower: Float[Tensor, "rows time 1"] | None
    gain_upper: Float[Tensor, "rows time 1"] | None
    panel: Alignment
    time: Timeline

    def counted(self, ahead: Ahead) -> Ahead:
        """With origins that count from the start of each row, and not of the window."""
        earliest = 0 if self.mask.shape[1] else -1
        return ahead._replace(origins=(ahead.origins - self.start[..., None]).clamp(min=earliest))

    def with_pools(self, pools: Pools) -> "Rows":
        return self._replace(panel=self.panel._replace(pools=pools))

    @classmethod
    def of(cls, window: Window, pools: Pools | None = None, time: Timeline = WHOLE) -> "Rows":
        """What is known only as history becomes NaN at the masked steps."""
        mask = window.mask.flatten(0, 1)
        start, length, unused, is_ragged = time.starts(mask), mask.shape[1], 0, True
        start = start.clamp(max=length - 1)
        if length <= 1:
            start, is_ragged = torch.zeros_like(start), False
        elif not is_recorded(mask):
            unused, is_ragged = int(start.min()), bool(start.min() < start.max())

        def aligned(x: Any) -> Any:
            if x is None:
                return None
            x = x.flatten(0, 1)
            x = (x[:, None] if x.ndim == 2 else x).mT[:, unused:]
            if not is_ragged:
                return x
            steps = start - unused + torch.arange(x.shape[1], device=x.device)
            found, is_inside = at(x, steps), (steps < x.shape[1])[..., None]
            if x.dtype == torch.bool:  # for which ONNX has no `where`
                return found & is_inside
            return torch.where(is_inside, found, torch.nan)

        def history(x: Tensor | None) -> Tensor | None:
            return None if x is None else torch.where(seen, aligned(x), torch.nan)

        seen = aligned(window.mask)
        values, dt = torch.where(seen, aligned(window.values), 0), window.dt
        if dt is not None and window.dt_ahead is not None:
            dt = torch.cat([dt, window.dt_ahead], -1)
        return cls(
            start,
            torch.where(seen, values, time.first(values)),
            seen,
            history(window.past),
            aligned(window.future),
            None if window.static is None else window.static.flatten(0, 1),
            aligned(dt),
            history(window.gain_lower),
            history(window.gain_upper),
            Alignment(window.mask.shape[1], start - unused, pools or Pools()),
            time,
        )
