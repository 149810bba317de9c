"""Scanning each series once for any number of origins, in pieces that fit the processor's cache."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from koss_plugins.layers.carry import Carry, State
from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.mixing import Pools
from koss_plugins.layers.time_axis import Timeline
from koss_plugins.networks.base import Network
from koss_plugins.networks.rows import Rows, is_recorded
from koss_plugins.networks.window import Window, joined, mapped
from koss_plugins.ops._backend import without_autocast

_STEPS_AT_ONCE = 12_000  # of all rows together: more falls out of the processor's cache
_FORECASTS_AT_ONCE = 6_000  # steps ahead
_STEPS_PER_ROW = 8  # what a row costs before it has a step
_SHORTEST_STRETCH = 64
_GPU_FACTOR = 128
PROGRESS_AFTER = 5.0  # seconds

type Read = Callable[[Any, Ahead], Any]
"""From a scan and origins within it to a record of (rows, origins, ...) tensors."""
type Report = Callable[[int], Any]
"""Takes how many more steps have been scanned or forecast."""


class Part(NamedTuple):
    """Some series of a window, and their state before it as (batch, series, size)."""

    window: Window
    state: State | None = None


class Origins(NamedTuple):
    """The same for every series."""

    at: Sequence[int]
    """The last step that each forecast sees, in rising order."""
    steps: int
    skipped: int = 0

    def within(self, first: int, last: int) -> "Origins":
        """Those of some positions in `at`."""
        return self._replace(at=self.at[first:last])

    def blocks(self, rows: Rows) -> Iterator[tuple[slice, "Origins"]]:
        """As many at a time as suit the cache, each with its positions in `at`."""
        size = len(self.at)
        if size > 1:
            most = _FORECASTS_AT_ONCE * (1 if rows.mask.is_cpu else _GPU_FACTOR)
            size = most // (len(rows.mask) * (self.steps + 2))
        for first in range(0, len(self.at), size := max(size, 1)):
            yield slice(first, first + size), self.within(first, first + size)

    def ahead(self, rows: Rows, start: int = 0) -> Ahead:
        """Counted from the step `start`."""
        count, device = rows.mask.shape[0], rows.mask.device
        origins = torch.tensor([origin - start for origin in self.at], device=device)
        steps = torch.arange(1, 1 + self.steps, device=device).expand(count, len(self.at), -1)
        return Ahead(origins[:, None].expand(count, -1, -1), steps, self.skipped)


class ScanningNetwork(Network):
    """A causal network in two halves: a scan of the history, and what is read from that."""

    shows_progress = False
    """Whether a sweep that takes long has a bar. A host's own bar moves only between batches."""

    def scan(self, rows: Rows) -> Any:
        """Its result has the rows as the field `rows`."""
        raise NotImplementedError

    def series_at_once(self, series: int, wanted: int) -> int:
        """How many of a window's series to scan together, if `wanted` would fit the cache."""
        return wanted

    def pools(self, parts: list[Part], origins: Origins) -> Pools:
        """What each part of a window's series needs to know about the others."""
        return Pools()

    def rows(
        self,
        window: Window,
        state: State | None = None,
        pools: Pools | None = None,
        carries: bool = False,
    ) -> Rows:
        """Their timeline is a `Carry` if they follow a state, or are asked to leave one."""
        time = Timeline(self.config.scans, self.shapes.input_size)
        if state is not None or carries:
            time = Carry(time, state and {k: x.flatten(0, 1) for k, x in state.items()})
        return Rows.of(window, pools, time)

    def new_state(self, window: Window) -> State:
        """That of series which have had no value yet, and whose windows look like this one."""
        rows = self.rows(window.part(slice(1), slice(1)).stretch(0, 0), carries=True)
        self.scan(rows)
        sizes = {dtype: x.shape[-1] for dtype, x in state_after(rows).items()}
        return {k: torch.zeros(*window.mask.shape[:2], size, dtype=k) for k, size in sizes.items()}

    def sweep(
        self,
        window: Window,
        origins: Origins,
        read: Read | None,
        state: State | None = None,
        advances: bool = False,
    ) -> Any:
        """What `read` gives at the origins, as (batch, series, origins, ...).

        The window follows `state`. With `advances`, that is moved on to the window's end in place.
        """
        by_batch, (batch, series, length) = [], window.mask.shape
        work = batch * series * (length + len(origins.at) * origins.steps)
        with without_autocast(window.values), _progress(self.shows_progress, work) as report:
            for parts in self._in_parts(Part(window, state), origins.steps):
                is_pooled = len(parts) > 1 and self.config.mixes_series
                pools = self.pools(parts, origins) if is_pooled else Pools()
                found = [self._through(x, origins, read, pools, advances, report) for x in parts]
                by_batch.append(joined(found, axis=1))
        return joined(by_batch, axis=0)

    def _in_parts(self, whole: Part, steps: int) -> list[list[Part]]:
        """By batch, and then by series."""
        (window, state), most = whole, _STEPS_AT_ONCE
        if is_recorded(window.mask):
            return [[whole]]
        (batch, series, length), extra = window.mask.shape, _STEPS_PER_ROW + 2 * steps
        most *= 1 if window.mask.is_cpu else _GPU_FACTOR
        if batch * series * (length + extra) <= most:
            return [[whole]]

        def parts(rows: slice, cost: int) -> list[Part]:
            width = self.series_at_once(series, max(1, most // cost))
            indices = ((rows, slice(j, j + width)) for j in range(0, series, width))
            return [
                Part(window.part(*index), state and {k: x[index] for k, x in state.items()})
                for index in indices
            ]

        costs = (length + extra - _first_steps(whole)).tolist()
        found, first, highest = [], 0, 0
        for row, cost in enumerate(costs):
            if row > first and (row + 1 - first) * series * max(highest, cost) > most:
                found.append(parts(slice(first, row), highest))
                first, highest = row, 0
            highest = max(highest, cost)
        return [*found, parts(slice(first, batch), highest)]

    def _through(
        self, part: Part, origins: Origins, read: Any, pools: Pools, advances: bool, report: Report
    ) -> Any:
        (window, state), found, done = part, [], 0
        series, stretches = window.mask.shape[1], _stretches(part, pools)
        for first, last in stretches:
            is_last = last == stretches[-1][1]
            stretch = window if len(stretches) == 1 else window.stretch(first, last)
            rows = self.rows(stretch, state, pools, carries=not is_last)
            scanned = self.scan(rows)
            count = len(origins.at) if is_last else bisect_left(origins.at, last)
            for positions, some in origins.within(done, count).blocks(rows):
                if pools.spans is not None:
                    shared = pools._replace(spans=pools.spans[:, :, done:][:, :, positions])
                    scanned = scanned._replace(rows=scanned.rows.with_pools(shared))
                found.append(read(scanned, some.ahead(rows, first)))
                report(rows.mask.shape[0] * len(some.at) * some.steps)
            report(rows.mask.shape[0] * (last - first))
            done = count
            if advances or not is_last:
                state = state_after(rows)
        for dtype, x in state.items() if advances and state else ():
            assert part.state is not None
            part.state[dtype].copy_(x)
        return mapped(joined(found or [None], axis=1), lambda x: x.unflatten(0, (-1, series)))


@contextmanager
def _progress(is_shown: bool, total: int) -> Iterator[Report]:
    if not is_shown:
        yield lambda _: None
        return
    from tqdm.auto import tqdm

    style = {"unit": " steps", "unit_scale": True, "leave": False}
    with tqdm(desc="Scanning", total=total, delay=PROGRESS_AFTER, **style) as bar:
        yield bar.update


def state_after(rows: Rows) -> State:
    """Of rows that have been scanned with a `Carry`, as (batch, series, size)."""
    assert isinstance(rows.time, Carry)
    return {k: x.unflatten(0, (-1, rows.panel.series)) for k, x in rows.time.state().items()}


def _first_steps(part: Part) -> Tensor:
    """Where each batch row's scan has to start."""
    is_empty = (part.window.mask.any(1).cumsum(1) == 0) & (part.state is None)
    return is_empty.sum(1)


def _stretches(part: Part, pools: Pools) -> list[tuple[int, int]]:
    """A long history is cut up, unless gradients or other parts' pools must span all of it."""
    mask = part.window.mask
    if is_recorded(mask) or not mask.is_cpu or torch.is_grad_enabled() or pools.blocks:
        return [(0, mask.shape[2])]
    batch, series, length = mask.shape
    size = max(_STEPS_AT_ONCE // (batch * series), _SHORTEST_STRETCH)
    first = 0 if length <= size else int(_first_steps(part).min())
    count = round((length - first) / size)
    if count <= 1:
        return [(0, length)]
    borders = [first + (length - first) * i // count for i in range(count + 1)]
    return list(pairwise(borders))
