"""A pretrained forecaster, and what a dataset adds: periods, covariates and a kind of output."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Float
from koss_plugins.layers.extrapolation import POINTS, Extrapolation
from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.gains import Controls
from koss_plugins.layers.innovations import LEAST_SIZE
from koss_plugins.layers.normalisation import standardise
from koss_plugins.layers.periods import SavedLags
from koss_plugins.layers.quantiles import SCORES, expectation, interpolation, leaky_floor
from koss_plugins.layers.time_axis import at
from koss_plugins.networks.base import Network, NetworkConfig
from koss_plugins.networks.drivers import Drivers
from koss_plugins.networks.forecaster import Forecaster, Series
from koss_plugins.networks.rows import Rows
from koss_plugins.networks.window import Forecast, Shapes, Window
from koss_plugins.ops import is_exporting
from koss_plugins.ops._backend import without_autocast

LONGEST_HISTORY = 2048
"""The lookback of a model that is given none."""
_STEPS_AT_ONCE = 12_000  # of all rows together: more falls out of the processor's cache
_PLAUSIBLE = 3.0  # standard deviations
_BELIEVED = 0.2  # a value with a lower gain is kept out of an extrapolation
_PRETRAINED_LR_SCALE = 0.15  # pretrained weights need only a nudge; new layers start from nothing


class Distribution(NamedTuple):
    """Shapes are (rows, origins, steps, ...)."""

    median: Float[Tensor, "*steps 1"]
    deviations: Float[Tensor, "*steps knots"]
    floor: Float[Tensor, "*steps 1"]
    hidden: Float[Tensor, "*steps width"]
    unit: Float[Tensor, "*steps 1"]
    gain: Float[Tensor, "rows time 1"]

    @property
    def scale(self) -> Float[Tensor, "*steps 1"]:
        """The standard deviation, were the distribution normal. The tails count for sparse data."""
        inner, outer = (
            (self.deviations[..., -1 - i] - self.deviations[..., i]) / (-2 * SCORES[i])
            for i in (2, 0)
        )
        return torch.lerp(inner, outer, 0.15)[..., None].clamp(min=LEAST_SIZE)


class Estimates(NamedTuple):
    """What the filters made of each step of a window. Before a value has come, there is none."""

    value: Float[Tensor, "batch series time"]
    gain: Float[Tensor, "batch series time"]
    prior: Float[Tensor, "batch series time"]
    """The forecast from the step before."""


class FilterNetwork(Network):
    """`training.calibration` sets its buffers from the data."""

    location_weights: Tensor
    quantile_weights: Tensor
    is_nonnegative: Tensor
    spread: Tensor
    typical_dt: Tensor
    steps_trained: Tensor

    def __init__(
        self,
        config: NetworkConfig,
        shapes: Shapes,
        forecaster: Forecaster,
        periods: Sequence[int] | None,
        gain_bounds: Sequence[float | str],
        is_irregular: bool,
    ) -> None:
        super().__init__(config, shapes)
        self.forecaster, self.gain_bounds = forecaster, gain_bounds
        self.finds_periods = periods is None
        self.periods = SavedLags(tuple(sorted({*(periods or ())})))
        if max(self.periods.values, default=0) > shapes.input_size:
            raise ValueError(
                f"periods must be at most the lookback, {shapes.input_size}, got {periods!r}"
            )
        has_covariates = shapes.past_features + shapes.future_features + shapes.static_features
        self.drivers = Drivers(shapes, config.head_size, config.backend) if has_covariates else None
        self.extrapolation = Extrapolation() if is_irregular else None
        self.extras = None
        if shapes.extras and not shapes.quantiles:
            self.extras = nn.Linear(config.head_size, shapes.extras)
            with torch.no_grad():
                self.extras.weight.mul_(0.02)  # not 0, or a mixture's parts would stay equal
                self.extras.bias.zero_()
        forecaster.lr_scale = _PRETRAINED_LR_SCALE  # type: ignore[assignment]
        quantile_weights = interpolation(shapes.quantiles)
        self.register_buffer("quantile_weights", quantile_weights, persistent=False)
        self.register_buffer("location_weights", interpolation([0.5]))
        self.register_buffer("is_nonnegative", torch.tensor(False))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("typical_dt", torch.ones(()))
        self.register_buffer("steps_trained", torch.tensor(0))

    def aim_at(self, quantile: float | None) -> None:
        """Make the forecast's location that quantile, or with None the mean."""
        self.location_weights.copy_(
            expectation() if quantile is None else interpolation([quantile])
        )

    def penalty(self) -> Tensor:
        """The network's own term of the training objective."""
        return self.spread.new_zeros(())

    def count_step(self) -> None:
        self.steps_trained += 1

    def forward(self, window: Window, ahead: Ahead | None = None) -> Forecast:
        """The horizon after the window, or else the steps `ahead`, with a batch row per origin."""
        batch, series, length = window.values.shape
        if ahead is None:
            if len(parts := self._in_parts(window)) > 1:
                fields = zip(*map(self, parts), strict=True)
                return Forecast(*(torch.cat(x) if x[0].ndim else x[0] for x in fields))
            steps = torch.arange(1, 1 + self.shapes.horizon, device=window.values.device)
            origins = steps.new_full((batch, 1, 1), length - 1)
            ahead = Ahead(origins, steps.expand(batch, 1, -1))
        ahead = Ahead(*(x[:, None].expand(-1, series, -1, -1).flatten(0, 1) for x in ahead))
        with without_autocast(window.values):
            found = self._outputs(self.distribution(Rows.of(window), ahead))
        location, unit, extras, floor = (
            x.unflatten(0, (-1, series)).transpose(1, 2).flatten(0, 1) for x in found
        )
        nothing = self.spread.new_zeros(())
        return Forecast(location[..., 0], unit[..., 0], extras, nothing, nothing, floor[..., 0])

    def _in_parts(self, window: Window) -> list[Window]:
        if is_exporting() or torch.compiler.is_compiling() or not window.values.is_cpu:
            return [window]
        batch, series, length = window.values.shape
        longest = length - int(window.mask.flatten(0, 1).any(0).int().argmax())
        size = max(1, _STEPS_AT_ONCE // (series * (longest + 2 * self.shapes.horizon)))
        return [window.rows(slice(first, first + size)) for first in range(0, batch, size)]

    def _outputs(self, found: Distribution) -> tuple[Tensor, ...]:
        """The location, the unit, the extras and the floor."""
        median, deviations, floor, hidden, unit, _ = found
        above = (median - floor).clamp(min=0).to(deviations.dtype)
        bounded = leaky_floor if self.training else torch.maximum
        location = bounded(median + deviations.maximum(-above) @ self.location_weights, floor)
        if self.extras is not None:
            unit, extras = found.scale.to(location.dtype), self.extras(hidden)
        else:
            extras = deviations @ self.quantile_weights
            extras = leaky_floor(extras, floor - median) if self.training else extras
            extras = (extras + (median - location)) / unit
        if self.training:
            return location, unit, extras, torch.full_like(floor, -torch.inf)
        return location, unit * self.spread, extras, floor

    def _controls(self, rows: Rows) -> Controls:
        like = self.spread.new_ones(()).expand_as(rows.mask)
        bounds: list[Tensor | None] = []
        for side, column in enumerate((rows.gain_lower, rows.gain_upper)):
            if column is not None:
                bounds.append(torch.where(column.isnan(), side, column).to(like.dtype))
            elif isinstance(bound := self.gain_bounds[side], str):
                raise ValueError(f"gain_bounds names the column {bound!r}, but the window lacks it")
            else:
                bounds.append(None if bound == side else bound * like)
        dt = rows.dt
        if dt is not None:
            dt = torch.where(dt.isnan(), 1, dt / self.typical_dt).to(like.dtype)
        return Controls(dt, *bounds)

    def distribution(self, rows: Rows, ahead: Ahead) -> Distribution:
        """`ahead` counts from the start of the window."""
        ahead = ahead._replace(origins=(ahead.origins - rows.start[..., None]).clamp(min=0))
        values, mask, periods = rows.values, rows.mask, self.periods.values
        length, targets = values.shape[1], ahead.origins + ahead.steps

        controls, elapsed = self._controls(rows), ahead.steps[..., None].to(self.spread.dtype)
        if controls.dt is not None:
            if controls.dt.shape[1] > length:  # the coming steps are known too
                time = controls.dt.cumsum(1)
                elapsed = at(time, targets) - ahead.latest(time)
            controls = controls._replace(dt=controls.dt[:, :length])

        shift: Tensor | float = 0.0
        factor: Tensor | float = 1.0
        move = driven = None
        if self.drivers is not None:
            timed = self.drivers.timed(rows)
            move, driven = self.drivers(rows, timed, ahead, periods).tensor_split([1], -1)
            if self.drivers.regression is not None:
                values, shift, factor = self.drivers.without_effects(rows, timed, ahead)

        first = values[:, :1]
        centred = torch.where(mask, values - first, 0).to(self.spread.dtype)
        series = Series(centred, mask, -first.to(centred.dtype), periods, controls)
        (median, deviations, hidden, unit), filtered = self.forecaster(
            series, ahead, elapsed, driven
        )
        median = median * (ahead.latest(mask.cumsum(1)) > 1)  # one value shows no direction
        gain = filtered.seen.weight
        if move is not None:
            median = median + move * unit
        if self.extrapolation is not None:
            greatest = 1.0 if controls.upper is None else controls.upper
            believed = series._replace(mask=gain > _BELIEVED * greatest)
            median = self._in_true_time(median, believed, ahead, elapsed)

        stays_positive = self.is_nonnegative & (ahead.latest((rows.values < 0).cumsum(1)) == 0)
        floor = torch.where(stays_positive, 0, -1e30).to(values.dtype)
        median = (median + first[:, None]) * factor + shift
        return Distribution(median, deviations * factor, floor, hidden, unit * factor, gain)

    def _in_true_time(
        self, median: Tensor, series: Series, ahead: Ahead, elapsed: Tensor
    ) -> Tensor:
        assert self.extrapolation is not None
        assert series.controls.dt is not None
        recent = ahead.origins + torch.arange(1 - POINTS, 1, device=median.device)
        values, mask, dt = (
            at(x[..., 0], recent).flatten(0, 1) for x in (*series[:2], series.controls.dt)
        )
        mask = mask & (recent >= 0).flatten(0, 1)
        x, shift, scale = standardise(values, mask)
        elapsed = elapsed[..., 0].flatten(0, 1)
        intervals = elapsed - nn.functional.pad(elapsed, (1, -1))
        by_rows = (median[..., 0].flatten(0, 1) - shift) / scale
        blended = shift + scale * self.extrapolation(by_rows, x, mask, dt, intervals)
        is_enough = mask.sum(-1, keepdim=True) > 2
        return torch.where(is_enough, blended, median[..., 0].flatten(0, 1)).view_as(median)

    def estimates(self, window: Window, count: int) -> Estimates:
        """The last `count` steps of the window, each as it was seen at its own time."""
        rows, (batch, series, length) = Rows.of(window), window.values.shape
        steps = torch.arange(length - count, length, device=rows.start.device)
        origins = (steps - 1).expand(batch * series, -1)[..., None]
        found = self.distribution(rows, Ahead(origins, torch.ones_like(origins)))
        steps = steps - rows.start
        observed, gain = at(rows.values[..., 0], steps), at(found.gain[..., 0], steps)
        prior = torch.where(steps > 0, found.median.maximum(found.floor)[..., 0, 0], observed)
        # A share of a wild value is still wild, so one that is doubted counts as a plausible one.
        limit = torch.where(gain < 0.5, _PLAUSIBLE * found.scale[..., 0, 0], torch.inf)
        value = prior + gain * (observed - prior).clamp(-limit, limit)
        is_begun = (window.mask.cumsum(-1) > 0)[..., -count:]
        value, gain, prior = (x.view_as(is_begun) for x in (value, gain, prior))
        value, prior = (torch.where(is_begun, x, torch.nan) for x in (value, prior))
        return Estimates(value, gain * is_begun, prior)
