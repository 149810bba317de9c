"""What a stream is given, as checked arrays of numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from koss_plugins.adapters.limits import LARGEST_VALUE, SIZE_RULE, control_faults
from koss_plugins.adapters.standalone import Standalone

LONGEST_INTERVAL = 10**6  # steps


class Reader:
    """`ids` is None for a stream of one series, whose inputs have no axis for the series."""

    def __init__(self, model: Standalone, ids: pd.Index | None) -> None:
        self.layout, self.config, self.ids = model.layout, model.network.config, ids
        self.count = 1 if ids is None else len(ids)
        self.typical_dt = float(model.network.typical_dt)
        self.timed = [*self.layout.past, *self.layout.future]

    def _in_order(self, name: str, x: pd.Series | pd.DataFrame) -> Any:
        """Labelled by series. One that is left out is missing."""
        assert self.ids is not None
        if x.index.equals(self.ids):
            return x
        if len(unknown := x.index.difference(self.ids, sort=False)) or x.index.has_duplicates:
            raise ValueError(
                f"{name} must be labelled with the stream's series, each at most once, but has "
                f"{[*(unknown if len(unknown) else x.index[x.index.duplicated()])[:5]]}"
            )
        return x.reindex(self.ids)

    def numbers(self, name: str, x: Any, steps: int | None) -> np.ndarray:
        """As (series, steps). With None for `steps`, `x` has no time axis."""
        if self.ids is not None and isinstance(x, pd.Series if steps is None else pd.DataFrame):
            x = self._in_order(name, x.T)
        x = np.asarray(x)
        if known := self.layout.categories.get(name):
            x = pd.Index(known).get_indexer(x.astype(str).ravel()).reshape(x.shape) + 1
        x = (np.where(pd.isna(x), np.nan, x) if x.dtype == object else x).astype(float)
        if (is_large := np.abs(x) > LARGEST_VALUE).any():
            raise ValueError(f"{name} is {x[is_large][0]:g}; {SIZE_RULE}, or None where missing")
        own = () if steps is None else (steps,)
        whole = own if self.ids is None else (self.count, *own)
        if x.shape not in (own, whole):
            raise ValueError(f"{name} must have the shape {whole}, got {x.shape}")
        return x.reshape(-1, steps or 1)

    def table(
        self, given: Mapping[str, Any], names: Sequence[str], steps: int | None
    ) -> np.ndarray:
        """As (series, names, steps). What has no axis for the series holds for all of them."""
        if given.keys() != set(names):
            raise ValueError(f"expected the covariates {list(names)}, got {list(given)}")
        found = np.empty((self.count, len(names), steps or 1))
        for column, name in enumerate(names):
            found[:, column] = self.numbers(name, given[name], steps)
        return found

    def steps(
        self, values: Any, dt: Any, covariates: Mapping[str, Any], steps: int | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The values and then the covariates as one table, and how many rows on each step lies.

        A model of regular data counts its periods in rows, so skipped rows are missing ones.
        """
        controls, rows = self.config.control_columns, None
        if self.ids is not None and np.ndim(values) == (steps is not None) and values is not None:
            raise ValueError(f"there must be values for each of the {self.count:,} series")
        if (name := controls.get("dt")) is not None:
            usual = np.full(() if steps is None else steps, self.typical_dt)
            dt = covariates.get(name, usual) if dt is None else dt
            covariates = {**covariates, name: dt}
        if dt is not None:
            intervals = self.numbers("dt", dt, steps) / self.typical_dt
            if not (is_valid := (intervals >= 0) & (intervals <= LONGEST_INTERVAL)).all():
                wrong = intervals[~is_valid][0] * self.typical_dt
                raise ValueError(
                    f"dt must be from 0 to {LONGEST_INTERVAL:,} usual steps, got {wrong:g}"
                )
            if name is None and (intervals != intervals[0]).any():
                raise ValueError("dt must be the same for all series; give NaN for a missing value")
            rows = None if name else np.maximum(1, intervals[0].round()).astype(int)
        table = np.empty((self.count, 1 + len(self.timed), steps or 1))
        table[:, 0] = self.numbers("the value", values, steps)
        if covariates or self.timed:
            table[:, 1:] = self.table(covariates, self.timed, steps)
        if controls.keys() - {"dt"}:
            columns = dict(zip(self.timed, torch.from_numpy(table[:, 1:]).unbind(1), strict=True))
            for column, is_wrong, rule in control_faults(self.config, columns.__getitem__):
                if is_wrong.any():
                    raise ValueError(f"{column} is {float(columns[column][is_wrong][0]):g}; {rule}")
        return table, rows
