"""Argument checks for the ops. Kernels trust their shapes, so a wrong one must stop here."""

from collections.abc import Sequence

from torch import Tensor

from koss_plugins.ops._weights import GainNetwork


def check_sequence(name: str, x: Tensor, axes: str, ndim_ok: bool) -> None:
    """Refuse a tensor that isn't floating-point, has the wrong axes or has no time step.

    Args:
        name: The argument's, for the message.
        x: The tensor.
        axes: Those that it should have, for the message.
        ndim_ok: Whether it has as many as that.
    """
    if not ndim_ok or x.shape[1] == 0:
        raise ValueError(f"{name} must be ({axes}) with time >= 1, got {tuple(x.shape)}")
    if not x.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {x.dtype}")


def check_tensor(name: str, tensor: Tensor | None, shape: Sequence[int], like: Tensor) -> None:
    """Refuse a tensor of the wrong shape, or on the wrong device.

    Args:
        name: The argument's, for the message.
        tensor: The tensor, or None if it is left out.
        shape: The one that it must have.
        like: A tensor on the right device.
    """
    if tensor is None:
        return
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if tensor.device != like.device:
        raise ValueError(f"{name} must be on {like.device}, got {tensor.device}")


def check_network(network: GainNetwork, inputs: int, outputs: int, like: Tensor) -> None:
    """Refuse a gain network whose weights don't fit the op or each other.

    Args:
        network: The weights.
        inputs: How many inputs it must take.
        outputs: How many gains it must give.
        like: A tensor on the right device.
    """
    hidden = network.w1.shape[0]
    check_tensor("network.w1", network.w1, (hidden, inputs), like)
    check_tensor("network.b1", network.b1, (hidden,), like)
    check_tensor("network.w2", network.w2, (outputs, hidden), like)
    check_tensor("network.b2", network.b2, (outputs,), like)
