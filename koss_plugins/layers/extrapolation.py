"""Forecasting in continuous time, for rows that come at irregular intervals."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Bool, Float

POINTS = 12
# Each fit's degree, and the weight of a row against that of the next newer one.
_FITS = ((0, 0.02), (1, 0.02), (1, 0.2), (1, 0.6), (2, 0.03), (2, 0.2), (2, 0.5))
_WIDTH = 32
_SHARPNESS, _PREFERENCE = 3.0, 8.0


class Extrapolation(nn.Module):
    """Blends a forecast by rows with local polynomials through the latest values, in true time.

    A map from rows to rows can't multiply a slope by an interval. Which fit to believe is decided
    for each window, from how the fits miss their newest values: a short one in a turn, a long one
    on a straight.
    """

    share: Tensor
    preference: Tensor
    degree: Tensor

    def __init__(self) -> None:
        super().__init__()
        degree, memory = torch.tensor(_FITS).T
        self.register_buffer("degree", degree[:, None].clone(), persistent=False)
        self.register_buffer("share", torch.zeros(()))
        self.register_buffer("preference", torch.zeros(1 + len(_FITS)))
        self.memory = nn.Parameter(memory.logit()[:, None] / 10)
        self.hidden = nn.Sequential(nn.Linear(3 * len(_FITS) + 4, _WIDTH), nn.GELU())
        self.choice = nn.Linear(_WIDTH, 1 + len(_FITS))
        nn.init.zeros_(self.choice.weight)
        nn.init.zeros_(self.choice.bias)

    def _fits(self, x: Tensor, mask: Tensor, dt: Tensor, ahead: Tensor) -> tuple[Tensor, Tensor]:
        """Each fit's values over the horizon, and its misses: (rows, fits, time)."""
        x, mask, dt = (column[:, None, -POINTS:] for column in (x, mask, dt))
        points, seen = x.shape[-1], mask.to(x.dtype)
        newer = seen.sum(-1, keepdim=True) - seen.cumsum(-1)
        weight = seen * (newer * nn.functional.logsigmoid(10 * self.memory)).exp()
        time = torch.cat([dt, ahead[:, None]], -1).cumsum(-1) - dt.sum(-1, keepdim=True)

        def along(target: Tensor, basis: Tensor) -> Tensor:
            past = basis[..., :points]
            size = (weight * past * past).sum(-1, keepdim=True) + 1e-6
            return basis * (weight * past * target[..., :points]).sum(-1, keepdim=True) / size

        # Gram-Schmidt, since runtimes for exported models have no linear solver.
        constant = torch.ones_like(time)
        line = time - along(time, constant)
        square = time * line
        square = square - along(square, constant) - along(square, line)
        level = along(x, constant)
        slope = along(x - level[..., :points], line)
        bend = along(x - (level + slope)[..., :points], square)
        fit = level + (self.degree > 0) * slope + (self.degree > 1) * bend
        return fit[..., points:], seen * (x - fit[..., :points])

    def calibrate(self, log_error: Callable[[], float]) -> None:
        """Start near the best candidate. `log_error` scores the forecasts as they then are."""
        self.share.fill_(1)
        errors = []
        for alone in torch.eye(len(self.preference)):
            self.preference.copy_(100 * alone)
            errors.append(log_error())
        self.preference.copy_(-_PREFERENCE * torch.tensor(errors).clamp(max=10))

    def forward(
        self,
        by_rows: Float[Tensor, "rows horizon"],
        x: Float[Tensor, "rows time"],
        mask: Bool[Tensor, "rows time"],
        dt: Float[Tensor, "rows time"],
        ahead: Float[Tensor, "rows horizon"],
    ) -> Float[Tensor, "rows horizon"]:
        fits, misses = self._fits(x, mask, dt, ahead)
        noise = misses[:, -1:, -6:].abs().mean(-1, keepdim=True) + 1e-5
        newest = nn.functional.pad(misses, (1, 0))[..., -2:] / noise
        apart = (fits - fits[:, 2:3]) / noise
        # Turning a window upside down must not change the choice.
        side = torch.where(apart[:, -2:-1, :1] < 0, -1, 1)
        whole = [(side * newest).flatten(1), noise[:, 0].log(), dt[:, -1:], x[:, -1:].abs()]
        by_step = [side * apart, ahead.cumsum(-1)[:, None]]
        features = [torch.cat(whole, dim=1)[..., None].expand(-1, -1, ahead.shape[-1]), *by_step]
        logits = _SHARPNESS * self.choice(self.hidden(torch.cat(features, dim=1).mT.asinh()))
        weights = (logits.to(x.dtype) + self.preference).softmax(-1)[..., 1:].mT
        return by_rows + self.share * (weights * (fits - by_rows[:, None])).sum(1)
