"""The KOSS recurrence, one segment at a time."""

import torch
from torch import Tensor

from koss_plugins._shapes import Bool, Float
from koss_plugins.ops._backend import is_exporting
from koss_plugins.ops._linear_scan.reference import by_doubling, linear_scan
from koss_plugins.ops._weights import GainNetwork, StateSpace


def _segment(
    x: Float[Tensor, "batch time channels"],
    dx: Float[Tensor, "batch time channels"],
    system: StateSpace,
    network: GainNetwork,
    dt: Float[Tensor, "batch time"] | None,
    s: Float[Tensor, "batch 1 channels state"],
) -> tuple[Tensor, Tensor]:
    """The decay and the drive of `h` at steps whose gain sees the state `s`."""
    x, dx = x[..., None], dx[..., None]
    a = torch.expm1(system.A if dt is None else dt[..., None, None] * system.A)
    innovation = x - (system.predictor * s).sum(-1, keepdim=True)
    K = network.gain(torch.cat([innovation, s.expand(-1, x.shape[1], -1, -1)], dim=-1))
    k = K * system.C
    return 1 + a * (1 - k * k), K * (dx - a * (1 - k) * x)


def kalman_scan(
    x: Float[Tensor, "batch time channels"],
    dx: Float[Tensor, "batch time channels"],
    system: StateSpace,
    network: GainNetwork,
    dt: Float[Tensor, "batch time"] | None,
    segment_length: int,
) -> Float[Tensor, "batch time channels"]:
    h = x.new_zeros(x.shape[0], 1, *system.A.shape)  # the state at the segment's start
    scan, outputs = by_doubling if is_exporting() else linear_scan, []
    for start in range(0, x.shape[1], segment_length):
        steps = slice(start, start + segment_length)
        elapsed = None if dt is None else dt[:, steps]
        states = scan(*_segment(x[:, steps], dx[:, steps], system, network, elapsed, h), h[:, 0])
        outputs.append((system.readout * states).sum(-1))
        h = states[:, -1:]
    return torch.cat(outputs, dim=1) + system.skip * x


def kalman_resume(
    x: Float[Tensor, "batch time channels"],
    dx: Float[Tensor, "batch time channels"],
    system: StateSpace,
    network: GainNetwork,
    dt: Float[Tensor, "batch time"] | None,
    states: Float[Tensor, "batch 2 channels state"],
    opens: Bool[Tensor, "batch time"],
) -> tuple[Tensor, Tensor]:
    (h, s), outputs = states.chunk(2, 1), []
    for t in range(x.shape[1]):
        step, s = slice(t, t + 1), torch.where(opens[:, t, None, None, None], h, s)
        elapsed = None if dt is None else dt[:, step]
        decay, drive = _segment(x[:, step], dx[:, step], system, network, elapsed, s)
        h = decay * h + drive
        outputs.append((system.readout * h).sum(-1))
    if not outputs:
        return x, states
    return torch.cat(outputs, 1) + system.skip * x, torch.cat([h, s], 1)
