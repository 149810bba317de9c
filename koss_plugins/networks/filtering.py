"""A pretrained forecaster, and what a dataset adds: periods, covariates and a kind of output."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Float
from koss_plugins.layers.decoder import Decoded
from koss_plugins.layers.extrapolation import POINTS, Extrapolation
from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.flat import FlatOutcomes
from koss_plugins.layers.gains import Controls, Filtered
from koss_plugins.layers.innovations import LEAST_SIZE, squash
from koss_plugins.layers.mixing import Pools
from koss_plugins.layers.normalisation import Standardised, standardise
from koss_plugins.layers.periods import SavedIntegers
from koss_plugins.layers.quantiles import SCORES, expectation, interpolation, leaky_floor
from koss_plugins.layers.regression import Effects
from koss_plugins.layers.time_axis import at
from koss_plugins.layers.window_map import MapInputs, WindowMap
from koss_plugins.networks.base import Network, NetworkConfig
from koss_plugins.networks.bounds import Bounds, Limits
from koss_plugins.networks.drivers import Drivers
from koss_plugins.networks.forecaster import Forecaster, Series
from koss_plugins.networks.pretrained import pretrained_weights, start_from
from koss_plugins.networks.rows import Rows, for_each_series
from koss_plugins.networks.window import Forecast, Shapes, Window, joined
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
    limits: Limits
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


def _panel_total(
    x: Float[Tensor, "rows origins k"], rows: Rows
) -> Float[Tensor, "batch 1 origins k"]:
    return x.unflatten(0, (-1, rows.panel.series)).sum(1, keepdim=True)


class FilterNetwork(Network):
    """`training.calibration` sets its buffers from the data."""

    location_weights: Tensor
    quantile_weights: Tensor
    spread: Tensor
    typical_dt: Tensor
    steps_trained: Tensor

    def __init__(
        self,
        config: NetworkConfig,
        shapes: Shapes,
        forecaster: Forecaster,
        gain_bounds: Sequence[float | str] = (0.0, 1.0),
        is_irregular: bool = False,
    ) -> None:
        super().__init__(config, shapes)
        start_from(forecaster, pretrained_weights(config.name))
        self.forecaster, self.gain_bounds, periods = forecaster, gain_bounds, config.periods
        self.bounds, self.flat = Bounds(config.bounds, config.backend), FlatOutcomes()
        self.periods = SavedIntegers(tuple(sorted({*(periods or ())})))
        if max(self.periods.values, default=0) > shapes.input_size:
            raise ValueError(
                f"periods must be at most the lookback, {shapes.input_size}, got {periods!r}"
            )
        has_covariates = shapes.past_features + shapes.future_features + shapes.static_features
        self.drivers = Drivers(shapes, config.head_size, config.scans) if has_covariates else None
        timed, static = shapes.past_features + shapes.future_features, shapes.static_features
        self.window_map = WindowMap(*shapes[:2], timed, static, config.mixes_series)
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
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("typical_dt", torch.ones(()))
        self.register_buffer("steps_trained", torch.tensor(0))

    def aim_at(self, quantile: float | None) -> None:
        """Make the forecast's location that quantile, or with None the mean."""
        self.location_weights.copy_(
            expectation() if quantile is None else interpolation([quantile])
        )

    @property
    def aims_at_mean(self) -> bool:
        return bool(self.location_weights.all())

    @property
    def takes_window_map(self) -> bool:
        """The map reads all values alike, so it is out where time steps or gains set some apart."""
        is_plain = self.extrapolation is None and self.gain_bounds[1] == 1
        is_frozen = not all(weight.requires_grad for weight in self.forecaster.parameters())
        return self.config.window_map and is_plain and not is_frozen

    def untrained(self) -> Self:
        """A copy with what a fit took from the data before its first step, and no more."""
        network, start = copy.deepcopy(self), self.config.build(self.shapes)
        network.load_state_dict(dict(start.named_parameters()), strict=False)
        network.window_map.percent.values = (0, 0)
        return network

    def look_at(self, window: Window, series: int) -> None:
        """Take what else is needed from a sample of the training part, which has so many series."""

    def series_at_once(self, series: int, wanted: int) -> int:
        """How many of a window's series to forecast together, if `wanted` would fit the cache."""
        return wanted

    def pools(self, parts: list[Window]) -> Pools:
        """What each part of a window's series needs to know about the others."""
        if not (self.config.mixes_series and any(self.window_map.percent.values)):
            return Pools()
        totals = []
        for part in parts:
            rows, ahead = Rows.of(part), self._horizon(part)
            ahead = rows.counted(for_each_series(ahead, rows.panel.series))
            summary = self.window_map.summary(rows.values, rows.mask, ahead, self.periods.values)
            totals.append(_panel_total(summary.spans, rows))
        return Pools(spans=torch.stack(totals).sum(0))

    def penalty(self) -> Tensor:
        """The network's own term of the training objective."""
        return self.spread.new_zeros(())

    def count_step(self) -> None:
        self.steps_trained += 1

    def forward(self, window: Window, ahead: Ahead | None = None) -> Forecast:
        """The horizon after the window, or else the steps `ahead`, with a batch row per origin."""
        with without_autocast(window.values):
            if ahead is not None:
                return self._forecast(window, ahead)
            forecasts = []
            for parts in self._in_parts(window):
                pools = self.pools(parts) if len(parts) > 1 else None
                found = [self._forecast(part, self._horizon(part), pools) for part in parts]
                forecasts.append(joined(found, axis=1))
            return joined(forecasts, axis=0)

    def _in_parts(self, window: Window) -> list[list[Window]]:
        """By batch, and then by series."""
        if is_exporting() or torch.compiler.is_compiling() or not window.values.is_cpu:
            return [[window]]
        batch, series, length = window.values.shape
        longest = length - int(window.mask.flatten(0, 1).any(0).int().argmax())
        rows = max(1, _STEPS_AT_ONCE // (longest + 2 * self.shapes.horizon))
        height, width = max(1, rows // series), self.series_at_once(series, rows)
        return [
            [
                window.part(slice(i, i + height), slice(j, j + width))
                for j in range(0, series, width)
            ]
            for i in range(0, batch, height)
        ]

    def _horizon(self, window: Window) -> Ahead:
        batch, _, length = window.values.shape
        steps = torch.arange(1, 1 + self.shapes.horizon, device=window.values.device)
        return Ahead(steps.new_full((batch, 1, 1), length - 1), steps.expand(batch, 1, -1))

    def _forecast(self, window: Window, ahead: Ahead, pools: Pools | None = None) -> Forecast:
        series = window.values.shape[1]
        found = self.distribution(Rows.of(window, pools), for_each_series(ahead, series))

        def by_origin(x: Tensor) -> Tensor:
            return x.unflatten(0, (-1, series)).transpose(1, 2).flatten(0, 1)

        location, unit, extras = map(by_origin, self._outputs(found))
        limits = Limits._make(None if x is None else by_origin(x) for x in found.limits)
        return Forecast(location[..., 0], unit[..., 0], extras, None if self.training else limits)

    def _outputs(self, found: Distribution) -> tuple[Tensor, Tensor, Tensor]:
        """The location, the unit and the extras."""
        median, deviations, limits, hidden, unit, _ = found
        above = (median - limits.lower).clamp(min=0).to(deviations.dtype)
        location = median + deviations.maximum(-above) @ self.location_weights
        location = leaky_floor(location, limits.lower) if self.training else limits.clip(location)
        if self.extras is not None:
            unit, extras = found.scale.to(location.dtype), self.extras(hidden)
        else:
            extras = deviations @ self.quantile_weights
            extras = leaky_floor(extras, limits.lower - median) if self.training else extras
            extras = (extras + (median - location)) / unit
        return location, unit if self.training else unit * self.spread, extras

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

    def series(self, rows: Rows) -> tuple[Series, Tensor, Effects | None]:
        """What the forecaster reads, the first value that it lacks, and the covariates' effects."""
        values, effects = (
            self.drivers.without_effects(rows) if self.drivers else (rows.values, None)
        )
        first, controls = values[:, :1], self._controls(rows)
        centred = torch.where(rows.mask, values - first, 0).to(self.spread.dtype)
        if controls.dt is not None:
            controls = controls._replace(dt=controls.dt[:, : values.shape[1]])
        zero, periods = -first.to(centred.dtype), self.periods.values
        return Series(centred, rows.mask, zero, periods, controls, rows.panel), first, effects

    def decode(
        self, series: Series, rows: Rows, ahead: Ahead, elapsed: Tensor, covariates: Tensor | None
    ) -> tuple[Decoded, Filtered]:
        return self.forecaster(series, ahead, elapsed, covariates)

    def _elapsed(self, rows: Rows, ahead: Ahead) -> Float[Tensor, "rows origins steps 1"]:
        dt = self._controls(rows).dt
        if dt is None or dt.shape[1] == rows.values.shape[1]:  # the coming steps aren't known
            return ahead.steps[..., None].to(self.spread.dtype)
        return at(dt.cumsum(1), ahead.origins + ahead.steps) - ahead.latest(dt.cumsum(1))

    def distribution(self, rows: Rows, ahead: Ahead) -> Distribution:
        """`ahead` counts from the start of the window."""
        ahead = rows.counted(ahead)
        (series, first, effects), elapsed = self.series(rows), self._elapsed(rows, ahead)
        move = driven = None
        if self.drivers is not None:
            move, driven = self.drivers(rows, ahead, series.periods).tensor_split([1], -1)

        decoded, filtered = self.decode(series, rows, ahead, elapsed, driven)
        has_direction = ahead.latest(rows.mask.cumsum(1)) > 1
        decoded = decoded._replace(median=decoded.median * has_direction)
        median, deviations, hidden, unit = self.flat(decoded, series.values, -series.zero, ahead)
        gain = filtered.seen.weight
        if move is not None:
            median = median + move * unit
        if self.extrapolation is not None:
            greatest = 1.0 if series.controls.upper is None else series.controls.upper
            believed = series._replace(mask=gain > _BELIEVED * greatest)
            median = self._in_true_time(median, believed, ahead, elapsed)

        median = median + first[:, None]
        if self.drivers is not None and effects is not None:
            shift, factor = self.drivers.coming(effects, rows, ahead)
            median, deviations, unit = median * factor + shift, deviations * factor, unit * factor
        limits = self.bounds(rows.values, rows.mask, ahead)
        found = Distribution(median, deviations, limits, hidden, unit, gain)
        if self.training or not any(self.window_map.percent.values):  # the two train apart
            return found
        inputs, frame = self.map_inputs(rows, ahead)
        is_new = ahead.latest(rows.mask.cumsum(1)) <= self.window_map.newcomer(series.periods)
        median = self.window_map.blended(median, found.scale, inputs, frame, is_new)
        return found._replace(median=median)

    def map_inputs(self, rows: Rows, ahead: Ahead) -> tuple[MapInputs, Standardised]:
        """`ahead` counts from the start of each row."""
        periods, others, covariates = self.periods.values, [], None
        summary = self.window_map.summary(rows.values, rows.mask, ahead, periods)
        if self.config.mixes_series:
            total = rows.panel.pools.spans
            total = _panel_total(summary.spans, rows) if total is None else total
            mean = 2 * total[..., :-1] / total[..., -1:].clamp(min=1)
            others.append(mean.expand(-1, rows.panel.series, -1, -1).flatten(0, 1))
        if self.drivers is not None and rows.static is not None:
            static = squash(self.drivers.static(rows.static))
            others.append(static[:, None].expand(-1, ahead.origins.shape[1], -1))
        if self.drivers is not None and self.drivers.regression is not None:
            covariates = partial(self.drivers.timed(rows).at, origins=ahead.origins)
        inputs = self.window_map.read(*rows[1:3], summary, ahead, periods, others, covariates)
        return inputs, summary.frame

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
        prior = torch.where(steps > 0, found.limits.clip(found.median)[..., 0, 0], observed)
        # A share of a wild value is still wild, so one that is doubted counts as a plausible one.
        limit = torch.where(gain < 0.5, _PLAUSIBLE * found.scale[..., 0, 0], torch.inf)
        value = prior + gain * (observed - prior).clamp(-limit, limit)
        is_begun = (window.mask.cumsum(-1) > 0)[..., -count:]
        value, gain, prior = (x.view_as(is_begun) for x in (value, gain, prior))
        value, prior = (torch.where(is_begun, x, torch.nan) for x in (value, prior))
        return Estimates(value, gain * is_begun, prior)
