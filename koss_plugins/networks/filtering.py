"""A pretrained forecaster, and what a dataset adds: periods, covariates and a kind of output."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.carry import State
from koss_plugins.layers.decoder import Decoded
from koss_plugins.layers.extrapolation import POINTS, Extrapolation
from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.flat import FlatOutcomes
from koss_plugins.layers.gains import Controls
from koss_plugins.layers.innovations import LEAST_SIZE, squash
from koss_plugins.layers.mixing import Pools
from koss_plugins.layers.normalisation import Standardised, standardise
from koss_plugins.layers.periods import SavedIntegers
from koss_plugins.layers.quantiles import SCORES, expectation, interpolation, leaky_floor
from koss_plugins.layers.regression import Effects
from koss_plugins.layers.time_axis import Trail, at
from koss_plugins.layers.window_map import MapInputs, WindowMap
from koss_plugins.networks.base import NetworkConfig
from koss_plugins.networks.bounds import Bounds, Breaches, Limits
from koss_plugins.networks.drivers import Drivers, Timed
from koss_plugins.networks.forecaster import Forecaster, Scanned, Series
from koss_plugins.networks.pretrained import pretrained_weights, start_from
from koss_plugins.networks.rows import Rows, for_each_series
from koss_plugins.networks.scanning import Origins, Part, ScanningNetwork, state_after
from koss_plugins.networks.window import Forecast, Shapes, Window, mapped
from koss_plugins.ops._backend import without_autocast

LONGEST_HISTORY = 2048
"""Without a lookback: the longest period, lag and training window. A forecast reads all steps."""
_BELIEVED = 0.2  # a value with a lower gain is kept out of an extrapolation
_PRETRAINED_LR_SCALE = 0.15  # pretrained weights need only a nudge; new layers start from nothing


class Distribution(NamedTuple):
    """Shapes are (rows, origins, steps, ...)."""

    median: Float[Tensor, "*steps 1"]
    deviations: Float[Tensor, "*steps knots"]
    limits: Limits
    hidden: Float[Tensor, "*steps width"]
    unit: Float[Tensor, "*steps 1"]
    has_seen: Bool[Tensor, "rows origins 1 1"]
    """Whether a value lies at or before the origin. If not, the rest has no meaning."""

    @property
    def scale(self) -> Float[Tensor, "*steps 1"]:
        """The standard deviation, were the distribution normal. The tails count for sparse data."""
        inner, outer = (
            (self.deviations[..., -1 - i] - self.deviations[..., i]) / (-2 * SCORES[i])
            for i in (2, 0)
        )
        return torch.lerp(inner, outer, 0.15)[..., None].clamp(min=LEAST_SIZE)


class Recent(NamedTuple):
    """The raw inputs, for the layers that look some steps back."""

    values: Trail
    mask: Trail
    timed: Timed | None


class Scan(NamedTuple):
    """What a forecast from any step of some rows needs."""

    rows: Rows
    recent: Recent
    series: Series
    first: Float[Tensor, "rows 1 1"]
    effects: Effects | None
    scanned: Scanned
    counts: Trail
    """Of the values so far, and of those that differ from the first."""
    breaches: Breaches
    believed: tuple[Trail, ...] | None
    """For an extrapolation: the values, which of them count, and the time steps."""


def _by_origin(x: Float[Tensor, "batch series origins *steps"]) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _panel_total(
    x: Float[Tensor, "rows origins k"], rows: Rows
) -> Float[Tensor, "batch 1 origins k"]:
    return x.unflatten(0, (-1, rows.panel.series)).sum(1, keepdim=True)


class FilterNetwork(ScanningNetwork):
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
        self.bounds, self.flat = Bounds(config.bounds), FlatOutcomes()
        self.periods = SavedIntegers(tuple(sorted({*(periods or ())})))
        if max(self.periods.values, default=0) > shapes.input_size:
            raise ValueError(
                f"periods must be at most the lookback, {shapes.input_size}, got {periods!r}"
            )
        has_covariates = shapes.past_features + shapes.future_features + shapes.static_features
        self.drivers = Drivers(shapes, config.head_size) if has_covariates else None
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

    @property
    def uses_window_map(self) -> bool:
        return any(self.window_map.percent.values) and not self.training  # the two train apart

    def pools(self, parts: list[Part], origins: Origins) -> Pools:
        if not self.uses_window_map or not origins.at:
            return Pools()
        total = torch.zeros(())
        for rows in (self.rows(*part) for part in parts):
            (values, mask, _), spans = self.recent(rows), []
            for _, some in origins.blocks(rows):
                ahead = rows.counted(some.ahead(rows))
                summary = self.window_map.summary(values, mask, ahead, self.periods.values)
                spans.append(_panel_total(summary.spans, rows))
            total = total + torch.cat(spans, 2)
        return Pools(spans=total)

    def penalty(self) -> Tensor:
        """The network's own term of the training objective."""
        return self.spread.new_zeros(())

    def count_step(self) -> None:
        self.steps_trained += 1

    def forward(self, window: Window, ahead: Ahead | None = None) -> Forecast:
        """The horizon after the window, or else the steps `ahead`, with a batch row per origin."""
        if ahead is None:
            return self.backtest(window, [window.values.shape[-1] - 1])
        series = window.values.shape[1]
        with without_autocast(window.values):
            scan = self.scan(self.rows(window))
            found = self.forecast(scan, for_each_series(ahead, series))
        return mapped(found, lambda x: _by_origin(x.unflatten(0, (-1, series))))

    def backtest(
        self, window: Window, origins: Sequence[int], skipped: int = 0, state: State | None = None
    ) -> Forecast:
        """The horizon after each of those steps, from one scan, with a batch row per origin.

        Each forecast is the one that the window would give if it ended at its origin, and had no
        covariates for the `skipped` steps after that. The window follows `state`.
        """
        if origins[-1] + 1 < window.values.shape[-1]:
            window = window.stretch(0, origins[-1] + 1)
        asked = Origins(origins, self.shapes.horizon, skipped)
        return mapped(self.sweep(window, asked, self.forecast, state), _by_origin)

    def step(self, window: Window, state: State) -> tuple[Forecast, State]:
        """The forecast and the state after a window of one step. Nothing changes in place."""
        series, scan = window.mask.shape[1], self.scan(self.rows(window, state))
        found = self.forecast(scan, Origins([0], self.shapes.horizon).ahead(scan.rows))
        forecast = mapped(found, lambda x: _by_origin(x.unflatten(0, (-1, series))))
        return forecast, state_after(scan.rows)

    def forecast(self, scan: Scan, ahead: Ahead) -> Forecast:
        """As (rows, origins, steps, ...)."""
        found = self.distribution(scan, ahead)
        location, unit, extras = self._outputs(found)
        if self.training:
            return Forecast(location[..., 0], unit[..., 0], extras)
        # A row's first value stands in before its start, and must not show.
        location = torch.where(found.has_seen, location, found.limits.clip(0 * location))
        unit = torch.where(found.has_seen, unit, LEAST_SIZE)
        return Forecast(location[..., 0], unit[..., 0], extras * found.has_seen, found.limits)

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
        dt = None if rows.dt is None else self._in_steps(rows.dt[:, : like.shape[1]], rows.mask)
        return Controls(dt, *bounds)

    def _in_steps(self, dt: Tensor, is_known: Tensor) -> Tensor:
        return torch.where(dt.isnan() | ~is_known, 1, dt / self.typical_dt).to(self.spread.dtype)

    def recent(self, rows: Rows) -> Recent:
        periods, time = self.periods.values, rows.time
        reach = self.window_map.reach(periods) if self.uses_window_map else 1
        timed = None
        if self.drivers is not None:
            timed = self.drivers.timed(rows, max(reach, *periods[:1], 2))
        return Recent(time.keep(rows.values, reach), time.keep(rows.mask, reach), timed)

    def series(self, rows: Rows, recent: Recent) -> tuple[Series, Tensor, Effects | None]:
        """What the forecaster reads, the first value that it lacks, and the covariates' effects."""
        values, effects = rows.values, None
        if self.drivers is not None and recent.timed is not None:
            values, effects = self.drivers.without_effects(rows, recent.timed)
        first = rows.time.first(values)
        centred = torch.where(rows.mask, values - first, 0).to(self.spread.dtype)
        known = -first.to(centred.dtype), self.periods.values, self._controls(rows), rows.panel
        return Series(centred, rows.mask, *known, time=rows.time), first, effects

    def scan_series(self, series: Series, rows: Rows) -> Scanned:
        return self.forecaster.scan(series)

    def scan(self, rows: Rows) -> Scan:
        time, recent, believed = rows.time, self.recent(rows), None
        series, first, effects = self.series(rows, recent)
        scanned = self.scan_series(series, rows)
        counts = time.total(torch.cat([rows.mask, series.values != 0], -1).to(rows.values.dtype))
        if self.extrapolation is not None:
            dt, _, upper = series.controls
            assert dt is not None
            counted = scanned.filtered.seen.weight > _BELIEVED * (1.0 if upper is None else upper)
            believed = tuple(time.keep(x, POINTS) for x in (series.values, counted, dt))
        breaches = self.bounds.scan(rows.values, rows.mask, time)
        return Scan(rows, recent, series, first, effects, scanned, counts, breaches, believed)

    def decode(
        self, scanned: Scanned, ahead: Ahead, elapsed: Tensor, covariates: Tensor | None
    ) -> Decoded:
        return self.forecaster.decode(scanned, ahead, elapsed, covariates)

    def _elapsed(self, rows: Rows, ahead: Ahead) -> Float[Tensor, "rows origins steps 1"]:
        if rows.dt is None or rows.dt.shape[1] == rows.values.shape[1]:  # coming steps are unknown
            return ahead.steps[..., None].to(self.spread.dtype)
        every = torch.arange(1, 1 + self.shapes.horizon, device=rows.dt.device)
        dt = self._in_steps(at(rows.dt, ahead.origins + every)[..., 0], every > ahead.skipped)
        return dt.cumsum(-1).gather(-1, ahead.steps - 1)[..., None]

    def distribution(self, scan: Scan, ahead: Ahead) -> Distribution:
        """`ahead` counts from the start of the window."""
        rows, recent, series, first, effects = scan[:5]
        has_begun = ahead.origins >= rows.start[..., None] - int(not rows.mask.shape[1])
        ahead, move, driven = rows.counted(ahead), None, None
        count, varied = ahead.latest(scan.counts).chunk(2, -1)
        count, elapsed = count * has_begun[..., None], self._elapsed(rows, ahead)
        if self.drivers is not None:
            driven = self.drivers(recent.timed, rows.static, ahead, series.periods)
            move, driven = driven.tensor_split([1], -1)

        decoded = self.decode(scan.scanned, ahead, elapsed, driven)
        has_direction = count > 1
        decoded = decoded._replace(median=decoded.median * has_direction)
        decoded = self.flat(decoded, varied == 0, -series.zero)
        median = decoded.median if move is None else decoded.median + move * decoded.unit
        if scan.believed is not None:
            median = self._in_true_time(median, scan.believed, ahead, elapsed)

        decoded = decoded._replace(median=median + first[:, None])
        if self.drivers is not None and effects is not None and recent.timed is not None:
            decoded = self.drivers.with_effects(decoded, effects, recent.timed, ahead)
        median, deviations, hidden, unit = decoded
        limits = self.bounds(scan.breaches, count, ahead)
        found = Distribution(median, deviations, limits, hidden, unit, count > 0)
        if not self.uses_window_map:
            return found
        inputs, frame = self.map_inputs(rows, recent, ahead)
        is_new = count <= self.window_map.newcomer(series.periods)
        median = self.window_map.blended(median, found.scale, inputs, frame, is_new)
        return found._replace(median=median)

    def map_inputs(
        self, rows: Rows, recent: Recent, ahead: Ahead
    ) -> tuple[MapInputs, Standardised]:
        """`ahead` counts from the start of each row."""
        (values, mask, timed), periods = recent, self.periods.values
        summary = self.window_map.summary(values, mask, ahead, periods)
        others, covariates = [], None
        if self.config.mixes_series:
            total = rows.panel.pools.spans
            total = _panel_total(summary.spans, rows) if total is None else total
            mean = 2 * total[..., :-1] / total[..., -1:].clamp(min=1)
            others.append(mean.expand(-1, rows.panel.series, -1, -1).flatten(0, 1))
        if self.drivers is not None and rows.static is not None:
            static = squash(self.drivers.static(rows.static))
            others.append(static[:, None].expand(-1, ahead.origins.shape[1], -1))
        if timed is not None and (timed.past or timed.future):
            covariates = partial(timed.at, ahead=ahead)
        inputs = self.window_map.read(values, mask, summary, ahead, periods, others, covariates)
        return inputs, summary.frame

    def _in_true_time(
        self, median: Tensor, believed: tuple[Trail, ...], ahead: Ahead, elapsed: Tensor
    ) -> Tensor:
        assert self.extrapolation is not None
        recent = ahead.origins + torch.arange(1 - POINTS, 1, device=median.device)
        values, mask, dt = (x.at(recent)[..., 0].flatten(0, 1) for x in believed)
        x, shift, scale = standardise(values, mask)
        elapsed = elapsed[..., 0].flatten(0, 1)
        intervals = elapsed - nn.functional.pad(elapsed, (1, -1))
        by_rows = (median[..., 0].flatten(0, 1) - shift) / scale
        blended = shift + scale * self.extrapolation(by_rows, x, mask, dt, intervals)
        is_enough = mask.sum(-1, keepdim=True) > 2
        return torch.where(is_enough, blended, median[..., 0].flatten(0, 1)).view_as(median)
