"""The state of a whole network between two stretches of its series."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from koss_plugins._shapes import Bool, Float, Int
from koss_plugins.layers.time_axis import Timeline, Trail, at, span
from koss_plugins.ops import GainNetwork, StateSpace, kalman_resume

type State = dict[torch.dtype, Float[Tensor, "batch _size"]]
"""Everything that the layers keep, side by side for each precision. Zeros are a new series."""


class Carry(Timeline):
    """One stretch of time, of any length from 0. It follows `state`, or with None starts afresh.

    Layers ask for earlier steps in the same order on every pass, so that order is the layout.
    """

    def __init__(self, like: Timeline, state: State | None) -> None:
        super().__init__(like.backend, like.longest)
        self._state = state
        self._read: dict[torch.dtype, int] = defaultdict(int)
        self._written: dict[torch.dtype, list[Tensor]] = defaultdict(list)

    def _recall(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        """The next piece of the state. `_remember` must follow before the next one is recalled."""
        dtype = _stored(like.dtype)
        if self._state is None:
            return like.new_zeros(like.shape[0], *shape)
        first = self._read[dtype]
        self._read[dtype] += math.prod(map(int, shape))  # a trace has tensors for sizes
        return self._state[dtype][:, first : self._read[dtype]].unflatten(1, shape).to(like.dtype)

    def _remember(self, x: Tensor) -> None:
        self._written[_stored(x.dtype)].append(x.to(_stored(x.dtype)).flatten(1))

    def _remember_end(self, trail: Trail) -> Trail:
        now, reach, steps = trail.now, trail.reach, self._steps
        if self._is_ragged:
            end = at(trail.whole(), self._lengths + torch.arange(reach, device=now.device))
        elif reach <= steps:
            end = span(now, steps - reach, reach)
        else:
            end = span(trail.whole(), steps, reach)
        self._remember(end)
        return trail

    def state(self) -> State:
        """After this stretch. A series that has yet to start stays new."""
        is_begun = self._age + self._lengths > 0
        return {k: torch.where(is_begun, torch.cat(x, 1), 0) for k, x in self._written.items()}

    def starts(self, mask: Bool[Tensor, "batch time"]) -> Int[Tensor, "batch 1"]:
        """This comes first in every pass. Rows then start together, and may end apart."""
        start = super().starts(mask)
        self._age = self._recall(start, (1,))
        start = start * (self._age == 0)
        self._lengths, self._steps = mask.shape[1] - start, mask.shape[1]
        self._is_ragged = self._steps > 1 and bool(start.any())
        self._remember(self._age + self._lengths)
        return start

    def since_start(self, steps: Int[Tensor, " batch *steps"]) -> Tensor:
        return steps + self._age.view(-1, *[1] * (steps.ndim - 1))

    def _phase(self, period: int) -> Int[Tensor, "batch 1"]:
        """Kept apart from the age, which stops counting at the limit of float32."""
        phase = self._recall(self._age, (1,))
        self._remember((phase + self._lengths) % period)
        return phase

    def first(self, x: Tensor) -> Tensor:
        first = self._recall(x, (1, *x.shape[2:]))
        first = torch.where(self._age[..., None] > 0, first, x[:, :1]) if self._steps else first
        self._remember(first)
        return first

    def keep(self, x: Tensor, reach: int = 1) -> Trail:
        return self._remember_end(Trail(x, self._recall(x, (reach, *x.shape[2:]))))

    def scan(self, a: Tensor | None, b: Tensor, period: int = 1, reach: int = 1) -> Trail:
        b = b.long() if b.dtype == torch.bool else b
        before = self._recall(b, (max(period, reach), *b.shape[2:]))
        start = span(before, before.shape[1] - period, period)
        return self._remember_end(Trail(self._scanned(a, b, period, start), before))

    def blocks(self, x: Tensor, size: int) -> Tensor:
        steps = torch.arange(x.shape[1] + size, device=x.device) - self._phase(size)
        is_inside = (steps >= 0) & (steps < x.shape[1])
        padded = torch.nn.functional.pad(x, (0, 0, 0, 1))
        return super().blocks(at(padded, torch.where(is_inside, steps, x.shape[1])), size)

    def block_totals(self, sums: Tensor) -> Tensor:
        totals = sums.cumsum(1) + self._recall(sums, (1, *sums.shape[2:]))
        self._remember(totals[:, -1:])
        return totals

    def of_last_block(self, x: Tensor, size: int, steps: int) -> Trail:
        ended = (torch.arange(steps, device=x.device) + 1 + self._phase(size)) // size
        before = self._recall(x, (1, x.shape[2]))
        return self._remember_end(Trail(at(torch.cat([before, x], 1), ended), before))

    def kalman_scan(
        self,
        x: Tensor,
        dx: Tensor,
        system: StateSpace,
        network: GainNetwork,
        dt: Tensor | None,
        segment_length: int,
    ) -> Tensor:
        steps = torch.arange(x.shape[1], device=x.device)
        opens = (steps + self._phase(segment_length)) % segment_length == 0
        if self._is_ragged:  # past its end a row stands still
            is_inside = steps < self._lengths
            opens, dx = opens & is_inside, dx * is_inside[..., None]
            dt = is_inside.to(x.dtype) * (1 if dt is None else dt)
        states = self._recall(x, (2, *system.A.shape))
        y, states = kalman_resume(x, dx, system, network, states, opens, dt=dt)
        self._remember(states)
        return y


def has_begun(state: State) -> Bool[Tensor, "*batch"]:
    """Whether each series has had a value. Its age comes first."""
    return state[torch.float32][..., 0] > 0


def flattened(state: State) -> Float[Tensor, "*batch size"]:
    """As one tensor, in the widest of its precisions."""
    return torch.cat(list(state.values()), -1)


def unflattened(flat: Float[Tensor, "*batch size"], like: State) -> State:
    parts = flat.split([x.shape[-1] for x in like.values()], -1)
    return {dtype: x.to(dtype) for dtype, x in zip(like, parts, strict=True)}


def _stored(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.float32
