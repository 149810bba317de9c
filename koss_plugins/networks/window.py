"""The records that pass between a host's adapter and a network."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from koss_plugins._shapes import Bool, Float
from koss_plugins.networks.bounds import Limits


class Shapes(NamedTuple):
    """The sizes that the data and the loss decide."""

    input_size: int
    horizon: int
    past_features: int = 0
    future_features: int = 0
    static_features: int = 0
    extras: int = 0
    """Outputs per step besides the location: quantiles, or a distribution's parameters."""
    series: int = 1
    """Series in a window."""
    quantiles: tuple[float, ...] = ()
    """In rising order, if that is what the extras are."""


class Window(NamedTuple):
    """A batch of histories, on any scale.

    Where `mask` is False, nothing else at that step is read as history. In a covariate, NaN means
    missing. The last four fields are control columns, which an adapter must pass on unscaled.
    """

    values: Float[Tensor, "batch series input_size"]
    mask: Bool[Tensor, "batch series input_size"]
    past: Float[Tensor, "batch series past_features input_size"] | None = None
    future: Float[Tensor, "batch series future_features input_size+horizon"] | None = None
    static: Float[Tensor, "batch series static_features"] | None = None
    dt: Float[Tensor, "batch series input_size"] | None = None
    gain_lower: Float[Tensor, "batch series input_size"] | None = None
    gain_upper: Float[Tensor, "batch series input_size"] | None = None
    dt_ahead: Float[Tensor, "batch series horizon"] | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Window":
        return Window._make(None if x is None else change(x) for x in self)

    def part(self, *index: slice | Tensor) -> "Window":
        """Some of the batch, and then of the series."""
        return self.map(lambda x: x[index])

    def stretch(self, first: int, last: int) -> "Window":
        """The steps from `first` to before `last`, with as much of their future as this one has."""
        length, now = self.values.shape[-1], slice(first, last)
        found = self._replace(static=None).map(lambda x: x[..., now])._replace(static=self.static)
        if self.future is not None:
            horizon = self.future.shape[-1] - length
            found = found._replace(future=self.future[..., first : last + horizon])
        if self.dt is not None and self.dt_ahead is not None:
            later = torch.cat([self.dt[..., last:], self.dt_ahead], -1)
            found = found._replace(dt_ahead=later[..., : self.dt_ahead.shape[-1]])
        return found

    def with_controls(
        self, columns: dict[str, str], past: Sequence[str], future: Sequence[str]
    ) -> "Window":
        """Fill each control field from the covariate that `columns` names for it."""
        found = {}
        for x, names in ((self.past, past), (self.future, future)):
            for field, name in columns.items():
                if x is not None and name in names:
                    found[field] = x[:, :, names.index(name), : self.values.shape[-1]]
        if absent := sorted(columns[field] for field in columns.keys() - found):
            raise ValueError(f"the control columns {absent} are not among the named covariates")
        if self.future is not None and columns.get("dt") in future:
            found["dt_ahead"] = self.future[
                :, :, future.index(columns["dt"]), self.values.shape[-1] :
            ]
        return self._replace(**found)


class Forecast(NamedTuple):
    """A network's answer, on the scale of its window.

    A quantile is `location + unit * extra`. A distribution is placed at `location` and stretched
    by `unit`, so no adapter needs to know which of its parameters is which.
    """

    location: Float[Tensor, "batch series horizon"]
    unit: Float[Tensor, "batch series horizon"]
    extras: Float[Tensor, "batch series horizon extras"]
    limits: Limits | None = None
    """Whatever is made of the forecast has to stay within them. The location does."""

    def is_finite(self) -> bool:
        return all(x.isfinite().all() for x in self[:3])

    def clip(self, x: Float[Tensor, "batch series horizon outputs"]) -> Tensor:
        return x if self.limits is None else self.limits.clip(x)

    def quantiles(self) -> Float[Tensor, "batch series horizon extras"]:
        """The extras as quantiles in rising order, so that they never cross."""
        extras = self.extras.sort(-1).values
        return self.clip(self.location[..., None] + self.unit[..., None] * extras)


def mapped(record: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A record of tensors, with each of them changed."""
    if record is None or isinstance(record, Tensor):
        return record if record is None else change(record)
    return record._make(mapped(field, change) for field in record)


def joined(parts: Sequence[Any], axis: int) -> Any:
    """Records of tensors as one, such as the forecasts of parts of a window."""
    first = parts[0]
    if first is None or len(parts) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat(list(parts), axis)
    return first._make(joined(field, axis) for field in zip(*parts, strict=True))
