"""A window's series as rows that each start at their first observation.

Padding then changes nothing, and a batch of short series costs no more than its longest one.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from koss_plugins._shapes import Bool, Float, Int
from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.mixing import Alignment, Pools
from koss_plugins.layers.time_axis import at
from koss_plugins.networks.window import Window
from koss_plugins.ops import is_exporting


def for_each_series(ahead: Ahead, series: int) -> Ahead:
    return Ahead._make(x[:, None].expand(-1, series, -1, -1).flatten(0, 1) for x in ahead)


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

    def counted(self, ahead: Ahead) -> Ahead:
        """With origins that count from the start of each row, and not of the window."""
        return ahead._replace(origins=(ahead.origins - self.start[..., None]).clamp(min=0))

    @classmethod
    def of(cls, window: Window, pools: Pools | None = None) -> "Rows":
        """Covariates and controls become NaN at the masked steps."""
        mask = window.mask.flatten(0, 1)
        length = mask.shape[1]
        start = (mask.cumsum(1) == 0).sum(1, keepdim=True).clamp(max=length - 1)
        is_traced = is_exporting() or torch.compiler.is_compiling()
        is_captured = mask.is_cuda and torch.cuda.is_current_stream_capturing()
        unused = 0 if is_traced or is_captured else int(start.min())

        def aligned(x: Tensor | None, blank: float = torch.nan) -> Tensor | None:
            if x is None:
                return None
            x = x.flatten(0, 1)
            x = (x[:, None] if x.ndim == 2 else x).mT[:, unused:]
            steps = start - unused + torch.arange(x.shape[1], device=x.device)
            is_read = at(mask, steps + unused) | (steps + unused >= length)
            return torch.where((is_read & (steps < x.shape[1]))[..., None], at(x, steps), blank)

        values, seen = (cast(Tensor, aligned(x, 0)) for x in (window.values, 1.0 * window.mask))
        dt = window.dt
        if dt is not None and window.dt_ahead is not None:
            dt = torch.cat([dt, window.dt_ahead], -1)
        return cls(
            start,
            torch.where(seen > 0, values, values[:, :1]),
            seen > 0,
            aligned(window.past),
            aligned(window.future),
            None if window.static is None else window.static.flatten(0, 1),
            aligned(dt),
            aligned(window.gain_lower),
            aligned(window.gain_upper),
            Alignment(window.mask.shape[1], start - unused, pools or Pools()),
        )
