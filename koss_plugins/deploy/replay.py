"""Running the same small computation again and again, as a CUDA graph does on a GPU.

A step of one series is about a thousand operations on a few numbers each, so its time is that of
calling them. Recorded once, their results have fixed places in memory: views and constants cost
nothing, and what is left are bare calls.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Call = Callable[[], Any]

# A ufunc is called in a third of the time of the same operation in torch.
_UFUNCS: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in ("abs", "add", "sign", "sqrt", "maximum", "minimum")},
    **{name: getattr(np, name) for name in ("exp", "log", "log1p", "isnan", "remainder")},
    **{name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "floor_divide")},
    "bitwise_not": np.invert,
    "neg": np.negative,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_LARGEST_FOR_NUMPY = 512  # torch is the quicker on more numbers
_COPIES = ("copy_", "clone", "_to_copy")
_SHAPE_ONLY = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")


class _Operation(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        return self.function.overloadpacket.__name__

    def reads(self) -> set[int]:
        return set() if self.name in _SHAPE_ONLY else _places([self.args, [*self.kwargs.values()]])


def _tensors(x: Any) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    for item in x if isinstance(x, list | tuple) else ():
        yield from _tensors(item)


def _places(x: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(x) if tensor.numel()}


def _record(function: Callable[[], Any]) -> tuple[list[_Operation], Any]:
    from torch.utils._python_dispatch import TorchDispatchMode

    operations = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            operations.append(_Operation(op, args, kwargs or {}, op(*args, **kwargs or {})))
            return operations[-1].result

    with torch.no_grad(), Recorder():
        return operations, function()


def _as_arrays(operands: Sequence[Any], out: Tensor) -> list[np.ndarray]:
    """The operands and then `out`, with as few axes as they can have."""
    like = next(x for x in operands if isinstance(x, Tensor))
    arrays = (
        x.detach().numpy()
        if isinstance(x, Tensor)
        else torch.tensor(x, dtype=torch.result_type(like, x)).numpy()
        for x in (*operands, out)
    )
    *inputs, output = arrays
    return [*(np.broadcast_to(x, output.shape).squeeze() for x in inputs), output.squeeze()]


def _call(operation: _Operation) -> Call:
    """It writes where the recorded result lies."""
    (function, args, kwargs, out), name = operation, operation.name
    if name == "rsub":
        name, args = "sub", args[::-1]
    if name == "clamp" and sum(bound is not None for bound in args[1:]) == 1:
        name, args = "maximum" if len(args) == 2 else "minimum", (args[0], args[-1])
    if name in _COPIES:
        source, target = _as_arrays([args[name == "copy_"]], out)
        return partial(np.copyto, target, source, "unsafe")
    if name in _UFUNCS and not kwargs and out.numel() <= _LARGEST_FOR_NUMPY:
        return partial(_UFUNCS[name], *_as_arrays(args, out))
    if name == "cat" and out.numel() <= 32 * _LARGEST_FOR_NUMPY:
        parts = [x.detach().numpy() for x in args[0] if x.numel()]
        return partial(np.concatenate, parts, args[1] if args[1:] else 0, out.numpy())

    name, args = operation.name, operation.args
    if name.endswith("_"):  # in place
        return partial(function, *args, **kwargs)
    direct: Any = getattr(torch, name, None) or getattr(torch._C._nn, name, None)
    try:
        call = partial(direct, *args, **kwargs, out=out)
        call()
        return call
    except TypeError:  # it has no form with `out`
        return partial(_copy_results, partial(function, *args, **kwargs), [*_tensors(out)])


def _copy_results(function: Call, outs: list[Tensor]) -> None:
    for out, found in zip(outs, _tensors(function()), strict=True):
        out.copy_(found)


class Replay:
    """`function`, for whatever the tensors `inputs` hold at each call.

    It is run once now, and may write to those inputs. Its control flow must not depend on their
    values. Every call returns the same tensors, with new contents.
    """

    def __init__(self, function: Callable[[], Any], inputs: Sequence[Tensor]) -> None:
        operations, self._result = _record(function)
        changing, live = _places(inputs), []
        for operation in operations:
            if not operation.reads() & changing:
                continue
            if operation.name == "_local_scalar_dense":
                raise RuntimeError("a step that is replayed can't branch on its inputs")
            written = _places(operation.result)
            if operation.name.endswith("_") or not written <= operation.reads():  # not a view
                changing |= written
                live.append(operation)
        needed, kept = _places([inputs, self._result]), []
        for operation in reversed(live):
            if _places(operation.result) & needed:
                needed |= operation.reads()
                kept.append(operation)
        with torch.no_grad():
            self._calls = [_call(operation) for operation in reversed(kept)]

    def __call__(self) -> Any:
        with torch.inference_mode(), np.errstate(all="ignore"):
            for call in self._calls:
                call()
        return self._result
