"""The learned tensors that the fused ops take, under the names of their equations."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import linear

from koss_plugins._shapes import Float


class GainNetwork(NamedTuple):
    """Two layers with a ReLU between them. The first input is the innovation.

    Args:
        w1: The first layer's weights.
        b1: Its biases.
        w2: The second layer's weights.
        b2: Its biases.
    """

    w1: Float[Tensor, "hidden inputs"]
    b1: Float[Tensor, " hidden"]
    w2: Float[Tensor, "outputs hidden"]
    b2: Float[Tensor, " outputs"]

    def gain(self, inputs: Float[Tensor, "*batch inputs"]) -> Float[Tensor, "*batch outputs"]:
        """Evaluate the network and squash its output into (0, 1).

        Args:
            inputs: The innovation, and then what else the op shows the network.
        """
        return linear(linear(inputs, self.w1, self.b1).relu(), self.w2, self.b2).sigmoid()


class StateSpace(NamedTuple):
    """The diagonal system of each channel of `kalman_scan`.

    The scan is stable for `A <= 0` and `|C| <= 0.9`.

    Args:
        A: The rate at which each state decays, with the learned step rate in it.
        C: How strongly the gain acts on each state.
        predictor: From the states to the expected input.
        readout: From the states to the output.
        skip: From the input straight to the output.
    """

    A: Float[Tensor, "channels state"]
    C: Float[Tensor, "channels state"]
    predictor: Float[Tensor, "channels state"]
    readout: Float[Tensor, "channels state"]
    skip: Float[Tensor, " channels"]


class FilterDynamics(NamedTuple):
    """How `observation_filter` carries its level, trend and spread from step to step.

    Args:
        rates: Six non-negative numbers. The level's decay, the trend's decay and the spread's
            growth are per unit of elapsed time. The other three are at most 1: the level's and
            the trend's share of each correction, and how far the spread moves towards the size of
            each innovation.
        mix: `mix[t, p]` weighs the filtered value `periods[p]` steps before step `t`.
        periods: Those distances, in steps.
    """

    rates: Float[Tensor, "6"]
    mix: Float[Tensor, "time periods"]
    periods: tuple[int, ...]


class Filtered(NamedTuple):
    """What `observation_filter` knows at each step.

    Args:
        values: The filtered values.
        gain: How far each observation was believed.
        innovation: Each observation less its prior.
        spread: The size that the innovation was expected to have. It grows over a gap.
    """

    values: Float[Tensor, "batch time"]
    gain: Float[Tensor, "batch time"]
    innovation: Float[Tensor, "batch time"]
    spread: Float[Tensor, "batch time"]


def split_like(flat: Float[Tensor, " total"], weights: Sequence[Tensor]) -> list[Tensor]:
    """Cut a vector into views.

    Args:
        flat: The vector.
        weights: Tensors with the shapes of its parts, in order.
    """
    parts = flat.split([weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
