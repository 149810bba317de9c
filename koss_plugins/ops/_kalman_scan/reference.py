"""The KOSS recurrence, one segment at a time."""

import torch
from torch import Tensor

from koss_plugins._shapes import Float
from koss_plugins.ops._linear_scan.reference import linear_scan
from koss_plugins.ops._weights import GainNetwork, StateSpace


def kalman_scan(
    x: Float[Tensor, "batch time channels"],
    dx: Float[Tensor, "batch time channels"],
    system: StateSpace,
    network: GainNetwork,
    dt: Float[Tensor, "batch time"] | None,
    segment_length: int,
) -> Float[Tensor, "batch time channels"]:
    A, C, predictor, readout, skip = system
    h = x.new_zeros(x.shape[0], 1, *A.shape)  # the state at the segment's start
    outputs = []
    for start in range(0, x.shape[1], segment_length):
        segment = slice(start, start + segment_length)
        x_t, dx_t = x[:, segment, :, None], dx[:, segment, :, None]
        a = torch.expm1(A if dt is None else dt[:, segment, None, None] * A)

        innovation = x_t - (predictor * h).sum(-1, keepdim=True)
        K = network.gain(torch.cat([innovation, h.expand(-1, x_t.shape[1], -1, -1)], dim=-1))
        k = K * C
        states = linear_scan(1 + a * (1 - k * k), K * (dx_t - a * (1 - k) * x_t), h[:, 0])

        outputs.append((readout * states).sum(-1))
        h = states[:, -1:]
    return torch.cat(outputs, dim=1) + skip * x
