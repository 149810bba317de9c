"""Covariates: a regression for what little data can tell, and a small network for the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from koss_plugins._shapes import Float
from koss_plugins.layers.decoder import Decoded
from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.innovations import squash
from koss_plugins.layers.normalisation import standardise
from koss_plugins.layers.quantiles import SCORES
from koss_plugins.layers.regression import Effects, Regression
from koss_plugins.layers.time_axis import Timeline, Trail
from koss_plugins.networks.rows import Rows
from koss_plugins.networks.window import Shapes

_WIDTH, _VIEWS = 48, 4
_REACH = 3.0  # times its range in training; a covariate beyond that counts as lying there


class Standardiser(nn.Module):
    """Scales each feature as it was in training. NaN stands for missing, and becomes the mean."""

    shift: Tensor
    scale: Tensor
    limit: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))
        self.register_buffer("limit", torch.zeros(features))

    def calibrate(self, x: Float[Tensor, "*batch features"] | None) -> None:
        if x is not None:
            pooled = x.flatten(0, -2).T
            found = standardise(pooled, ~pooled.isnan())
            self.shift.copy_(found.shift[:, 0])
            self.scale.copy_(found.scale[:, 0])
            # Nothing can be learned about a feature that never varied, so it is kept out.
            self.limit.copy_(_REACH * found.values.abs().amax(-1) * ~found.is_flat[:, 0])

    def forward(self, x: Float[Tensor, "*batch features"]) -> Float[Tensor, "*batch features"]:
        z = (torch.where(x.isnan(), 0, x - self.shift) / self.scale).to(self.scale.dtype)
        return z.maximum(-self.limit).minimum(self.limit)


class Timed(NamedTuple):
    """Standardised covariates on the target's time axis."""

    past: Trail | None
    future: Trail | None
    """It runs on past the history. There it counts whether or not a target comes to be seen."""
    mask: Trail
    time: Timeline
    delays: Tensor
    persistence: Tensor

    def so_far(self) -> Float[Tensor, "rows time features"]:
        rows, length, _ = self.mask.now.shape
        return self.at(torch.arange(length, device=self.delays.device).expand(rows, -1))

    def at(self, steps: Tensor, ahead: Ahead | None = None) -> Float[Tensor, "*steps features"]:
        """A past covariate acts after its delay. Where that lies past the origin, it fades."""
        found = []
        if self.future is not None:
            inside = steps - self.time.since_start(steps).clamp(max=0)
            counts = self.mask.nearest(inside)
            if ahead is not None:
                distance = (inside - ahead.origins)[..., None]
                counts = (distance > ahead.skipped) | (counts & (distance <= 0))
            found.append(self.future.nearest(inside) * counts)
        if self.past is not None:
            source, whole = steps[..., None] - self.delays, self.past.whole()
            known = source if ahead is None else source.minimum(ahead.origins[..., None])
            index = (known + self.past.reach).clamp(0, whole.shape[1] - 1).flatten(1, -2)
            values = whole.gather(1, index).view_as(source) * (self.time.since_start(source) >= 0)
            found.append(values * self.persistence ** (source - known))
        return torch.cat(found, -1)

    def uncertainty(self, ahead: Ahead) -> Float[Tensor, "*steps features"]:
        """The standard deviation of each covariate at the steps ahead, about what `at` gives."""
        unknown = (ahead.steps[..., None] - self.delays).clamp(min=0)
        deviation = (1 - self.persistence ** (2 * unknown)).sqrt()
        return pad(deviation, (0 if self.future is None else self.future.now.shape[-1], 0))


class Drivers(nn.Module):
    delays: Tensor
    persistence: Tensor

    def __init__(self, shapes: Shapes, width: int) -> None:
        super().__init__()
        self.past = Standardiser(shapes.past_features)
        self.future = Standardiser(shapes.future_features)
        self.static = Standardiser(shapes.static_features)
        self.longest_delay = max(1, min(shapes.input_size // 2, 4 * shapes.horizon))
        self.register_buffer("delays", torch.ones(shapes.past_features, dtype=torch.int64))
        self.register_buffer("persistence", torch.ones(shapes.past_features))
        timed = shapes.past_features + shapes.future_features
        self.regression = Regression(timed) if timed else None
        features = _VIEWS * timed + shapes.static_features
        self.hidden = nn.Linear(features + 1, _WIDTH)
        self.outputs = nn.Linear(_WIDTH + features, 1 + width, bias=False)
        with torch.no_grad():
            self.hidden.weight.mul_(3)  # into the bend, which gives interactions from the start
            self.outputs.weight.zero_()

    def timed(self, rows: Rows, reach: int = 1) -> Timed:
        past = future = None
        if rows.past is not None:
            past = rows.time.keep(self.past(rows.past), reach + self.longest_delay)
        if rows.future is not None:
            future = rows.time.keep(self.future(rows.future), reach)
        mask = rows.time.keep(rows.mask, reach)
        return Timed(past, future, mask, rows.time, self.delays, self.persistence)

    def calibrate(self, rows: Rows) -> None:
        """The scales, and the delay at which a past covariate's changes best fit the target's."""
        self.past.calibrate(rows.past)
        self.static.calibrate(rows.static)
        if rows.future is not None:
            so_far = rows.future[:, : rows.mask.shape[1]]
            self.future.calibrate(torch.where(rows.mask, so_far, torch.nan))
        if rows.past is None or rows.past.shape[1] < 3:
            return
        z, pairs = self.past(rows.past).mT, (rows.mask[:, 1:] & rows.mask[:, :-1]).mT
        target = standardise(rows.values.mT.diff(), pairs).values.clamp(-4, 4).to(z.dtype)
        size = 2 * z.shape[-1]
        spectra = torch.fft.rfft(target, size) * torch.fft.rfft(z.diff() * pairs, size).conj()
        agreement = torch.fft.irfft(spectra, size)[..., 1 : 1 + min(self.longest_delay, size // 4)]
        self.delays.copy_(1 + agreement.square().sum(0).argmax(-1))
        products = (z[..., 1:] * z[..., :-1] * pairs).sum((0, 2))
        self.persistence.copy_((products / (z.square().sum((0, 2)) + 1e-9)).clamp(0.01, 1.0))

    def without_effects(self, rows: Rows, timed: Timed) -> tuple[Tensor, Effects | None]:
        """The values less the regression's effects, and those effects."""
        if self.regression is None:
            return rows.values, None
        terms = self.regression.terms(timed.so_far())
        effects = self.regression(rows.values, terms, rows.mask, rows.time)
        shift, factor = effects.split(effects.of(terms))
        return (rows.values - shift) / factor, effects

    def with_effects(
        self, decoded: Decoded, effects: Effects, timed: Timed, ahead: Ahead
    ) -> Decoded:
        """A forecast of the series without the regression's effects, with those that are coming.

        Past its delay a past covariate is itself unknown, which widens the quantiles.
        """
        assert self.regression is not None
        terms, z = self.regression.terms, timed.at(ahead.origins + ahead.steps, ahead)
        shift, factor = effects.split(effects.of(terms(z), ahead))
        median = decoded.median * factor + shift
        deviations, unit = decoded.deviations * factor, decoded.unit * factor
        if timed.past is not None:
            apart = timed.uncertainty(ahead)
            by_term = effects.of_each(terms(z + apart) - terms(z - apart), ahead) / 2
            by_feature = by_term.unflatten(-1, (-1, z.shape[-1])).sum(-2)
            doubt = by_feature.norm(dim=-1, keepdim=True)
            doubt = doubt * torch.where(effects.multiply, median.detach().abs(), 1).to(doubt)
            size, scores = unit.detach() + doubt, doubt.new_tensor(SCORES)
            squares = (deviations / size).square() + (scores * doubt / size).square()
            deviations, unit = size * scores.sign() * (squares + 1e-30).sqrt(), unit.maximum(doubt)
        return Decoded(median, deviations, decoded.hidden, unit)

    def forward(
        self, timed: Timed, static: Tensor | None, ahead: Ahead, periods: Sequence[int]
    ) -> Float[Tensor, "rows origins steps 1+width"]:
        """A move of the forecast in units of its spread, and an input to the decoder."""
        origins, features = ahead.origins, []
        if self.regression is not None:
            steps = origins + ahead.steps
            period = periods[0] if periods else 2
            others = origins, steps - 1, steps - period * ahead.cycles(period)
            now = timed.at(steps, ahead)
            features = [now, *(now - timed.at(other, ahead) for other in others)]
        if static is not None:
            features.append(self.static(static)[:, None, None].expand(*ahead.steps.shape, -1))
        x = squash(torch.cat(features, -1))
        hidden = silu(self.hidden(torch.cat([x, ahead.steps[..., None].to(x).log()], -1)))
        return self.outputs(torch.cat([hidden, x], -1))
