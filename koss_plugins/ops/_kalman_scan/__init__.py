"""`kalman_scan`: checks its arguments and picks a back end."""

from torch import Tensor

from koss_plugins._shapes import Bool, Float
from koss_plugins.ops._backend import (
    Backend,
    cast,
    is_exporting,
    padded,
    resolve,
    run_kernel,
    run_reference,
    state_dtype,
)
from koss_plugins.ops._checks import check_network, check_sequence, check_tensor
from koss_plugins.ops._kalman_scan import reference
from koss_plugins.ops._weights import GainNetwork, StateSpace

_TRITON_LIMIT = (
    "takes up to 2,048 states times gain units, each rounded up to a power of two from 16"
)


def _check(
    x: Tensor, dx: Tensor, dt: Tensor | None, system: StateSpace, network: GainNetwork
) -> None:
    channels, state_size = x.shape[2], system.A.shape[-1]
    check_tensor("dx", dx, x.shape, x)
    check_tensor("dt", dt, x.shape[:2], x)
    for name, matrix in zip(StateSpace._fields[:4], system[:4], strict=True):
        check_tensor(f"system.{name}", matrix, (channels, state_size), x)
    check_tensor("system.skip", system.skip, (channels,), x)
    check_network(network, 1 + state_size, state_size, x)


def kalman_scan(
    x: Float[Tensor, "batch time channels"],
    dx: Float[Tensor, "batch time channels"],
    system: StateSpace,
    network: GainNetwork,
    *,
    dt: Float[Tensor, "batch time"] | None = None,
    segment_length: int = 16,
    backend: Backend = "auto",
) -> Float[Tensor, "batch time channels"]:
    """The KOSS recurrence. For each channel, with `a = expm1(dt * A)` and `k = K * C`:

        innovation[t] = x[t] - predictor . s
        K[t] = network.gain([innovation[t], s])
        h[t] = (1 + a (1 - k^2)) h[t-1] + K (dx[t] - a (1 - k) x[t])
        y[t] = readout . h[t] + skip * x[t]

    `s` is the state at the start of the segment, so `segment_length=1` is the exact closed loop.
    `dx` is the change of `x` per step, and `dt >= 0` the elapsed time (1 if left out). The state
    starts at zero and is at least float32; `y` has the precision of `x`.

    Args:
        x: The input of each channel.
        dx: Its change per step.
        system: Each channel's diagonal system.
        network: The gain network, which all channels share.
        dt: The time since the step before.
        segment_length: Steps for which the gain sees one state.
        backend: "auto", "fastest", "reference", "numba" or "triton".
    """
    check_sequence("x", x, "batch, time, channels", x.ndim == 3)
    if segment_length < 1:
        raise ValueError(f"segment_length must be at least 1, got {segment_length}")
    _check(x, dx, dt, system, network)

    shared_memory = padded(system.A.shape[-1], 16) * padded(len(network.b1), 16)
    chosen = resolve(backend, x, _TRITON_LIMIT if shared_memory > 2048 else "")
    dtype, state = x.dtype, state_dtype(x.dtype)
    system, network = StateSpace(*cast(system, state)), GainNetwork(*cast(network, state))
    (dt,) = cast([dt], state)
    if chosen != "triton":  # which reads half precision as it is
        x, dx = cast([x, dx], state)
    if chosen == "reference":
        y = run_reference(reference.kalman_scan, x, dx, system, network, dt, segment_length)
    else:
        (y,) = run_kernel("kalman_scan", chosen, (x, dx, dt, *system, *network), [segment_length])
    return y.to(dtype)


def kalman_resume(
    x: Float[Tensor, "batch time channels"],
    dx: Float[Tensor, "batch time channels"],
    system: StateSpace,
    network: GainNetwork,
    states: Float[Tensor, "batch 2 channels state"],
    opens: Bool[Tensor, "batch time"],
    *,
    dt: Float[Tensor, "batch time"] | None = None,
) -> tuple[Float[Tensor, "batch time channels"], Float[Tensor, "batch 2 channels state"]]:
    """`kalman_scan` from given states, for forecasting: the kernel gives no gradient.

    Args:
        x: The input of each channel, for any number of steps from 0.
        dx: Its change per step.
        system: Each channel's diagonal system.
        network: The gain network, which all channels share.
        states: `h` and then `s`, before the first step.
        opens: The steps at which a row starts a segment.
        dt: The time since the step before.

    Returns:
        `y`, and the states after the last step.
    """
    check_tensor("states", states, (x.shape[0], 2, x.shape[2], system.A.shape[-1]), x)
    check_tensor("opens", opens, x.shape[:2], x)
    _check(x, dx, dt, system, network)
    dtype, state = x.dtype, state_dtype(x.dtype)
    system, network = StateSpace(*cast(system, state)), GainNetwork(*cast(network, state))
    x, dx, dt, states = cast([x, dx, dt, states], state)
    if x.shape[1] <= 1 or not x.is_cpu or is_exporting():
        y, states = run_reference(
            reference.kalman_resume, x, dx, system, network, dt, states, opens
        )
    else:
        from koss_plugins.ops._kalman_scan import cpu  # Numba is slow to import

        y, states = cpu.resume((x, dx, dt, *system, *network), states, opens)
    return y.to(dtype), states.to(dtype)
