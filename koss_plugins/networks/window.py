"""The records that pass between a host's adapter and a network."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from koss_plugins._shapes import Bool, Float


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
    median: bool = True
    """Whether the loss wants the median of the location, as the linear shortcut roughly gives."""


class Window(NamedTuple):
    """A batch of histories, on any scale.

    Where `mask` is False, nothing else at that step is read. In a covariate, NaN means missing.
    The last four fields are control columns, which an adapter must pass on unscaled.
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

    def rows(self, chosen: slice | Tensor) -> "Window":
        """Part of the batch."""
        return Window(*(x if x is None else x[chosen] for x in self))  # type: ignore[arg-type]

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
    penalty: Float[Tensor, ""]
    """The network's own term of the training objective."""
    stray: Float[Tensor, ""]
    """The mean of log(1 + |c|), for the standardised correction c to the linear map."""
    floor: Float[Tensor, "batch series 1"] | None = None
    """No quantile lies below it."""

    def is_finite(self) -> bool:
        return all(x.isfinite().all() for x in self[:3])

    def quantiles(self) -> Float[Tensor, "batch series horizon extras"]:
        """The extras as quantiles in rising order, so that they never cross."""
        found = self.location[..., None] + self.unit[..., None] * self.extras.sort(-1).values
        return found if self.floor is None else found.maximum(self.floor[..., None])
