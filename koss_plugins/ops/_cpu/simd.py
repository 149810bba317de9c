"""A SIMD vector type for Numba.

LLVM's auto-vectoriser gives up on a recurrence that holds `exp` and a small network. With this
type a kernel is written like scalar code, and each value holds `LANES` independent series. LLVM
splits the vectors into whatever registers the processor has (SSE, AVX2, AVX-512 or NEON).
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

LANES = 32

# Numba types these values, not mypy; the aliases are for the reader.
type Vector = Any
type Vectors = Any


class _VectorType(types.Type):
    def __init__(self, scalar: types.Float) -> None:
        self.scalar = scalar
        super().__init__(f"{scalar}x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        scalar = manager.lookup(vector.scalar).get_value_type()
        super().__init__(manager, vector, ir.VectorType(scalar, LANES))


@intrinsic
def as_vectors(_: Any, array: Any) -> Any:
    """View an array of numbers as one of vectors, without its last axis.

    Args:
        array: A C-contiguous `(..., LANES)` array.
    """
    result = types.Array(_VectorType(array.dtype), array.ndim - 1, "C", aligned=False)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        source = context.make_array(array)(context, builder, args[0])
        view = context.make_array(result)(context, builder)
        strides = cgutils.unpack_tuple(builder, source.strides)[:-1]
        populate_array(
            view,
            data=builder.bitcast(source.data, view.data.type),
            shape=cgutils.unpack_tuple(builder, source.shape)[:-1],
            strides=strides,
            itemsize=strides[-1],
            meminfo=source.meminfo,
        )
        context.nrt.incref(builder, result, view._getvalue())
        return view._getvalue()

    return result(array), generate


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes.

    Args:
        vector: What to add up.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value, width = args[0], LANES
        while width := width // 2:
            upper = [lane % width + width for lane in range(LANES)]
            order = ir.Constant(ir.VectorType(ir.IntType(32), LANES), upper)
            value = builder.fadd(value, builder.shuffle_vector(value, value, order))
        return builder.extract_element(value, ir.IntType(32)(0))

    return vector.scalar(vector), generate


def _instruction(name: str) -> Callable[[_Traced, Any], _Traced]:
    def emit(a: _Traced, b: Any) -> _Traced:
        # Fused multiply-adds only: reassociation would break `_exp_parts`, and NaN must spread.
        return a.wrap(getattr(a.builder, name)(a.value, a.wrap(b).value, flags=("contract",)))

    return emit


class _Traced:
    """A vector while a kernel compiles: arithmetic on it emits LLVM instructions."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def wrap(self, other: Any) -> _Traced:
        if isinstance(other, int | float):
            other = ir.Constant(self.value.type, [float(other)] * LANES)
        return other if isinstance(other, _Traced) else _Traced(self.builder, other)

    __add__ = __radd__ = _instruction("fadd")
    __mul__ = __rmul__ = _instruction("fmul")
    __sub__ = _instruction("fsub")
    __truediv__ = _instruction("fdiv")


def _lanewise[F: Callable[..., Any]](function: F, *python_operators: Any) -> F:
    """Let kernels call `function` on vectors and numbers, by tracing it where it is called."""
    arity = len(inspect.signature(function).parameters)

    def result_type(*kinds: Any) -> _VectorType | None:
        return next((kind for kind in kinds if isinstance(kind, _VectorType)), None)

    result_type.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = signature.return_type
        blank = ir.Constant(context.get_value_type(vector), ir.Undefined)
        first_lane = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)

        def trace(value: Any, kind: Any) -> _Traced:
            if kind != vector:
                number = context.cast(builder, value, kind, vector.scalar)
                seeded = builder.insert_element(blank, number, ir.IntType(32)(0))
                value = builder.shuffle_vector(seeded, blank, first_lane)
            return _Traced(builder, value)

        return function(*(trace(*x) for x in zip(args, signature.args, strict=True))).value

    for key in python_operators:
        type_callable(key)(lambda _: result_type)
        for kinds in ((_VectorType,) * 2, (_VectorType, types.Number), (types.Number, _VectorType)):
            lower_builtin(key, *kinds)(generate)
    if not python_operators:
        type_callable(function)(lambda _: result_type)
        lower_builtin(function, *[types.Any] * arity)(generate)
    return function


_lanewise(lambda a, b: a + b, operator.add, operator.iadd)
_lanewise(lambda a, b: a - b, operator.sub, operator.isub)
_lanewise(lambda a, b: a * b, operator.mul, operator.imul)
_lanewise(lambda a, b: a / b, operator.truediv)


@_lanewise
def fill(like: Vector, number: Any) -> Vector:
    """A vector with one number in every lane.

    Args:
        like: A vector of the precision to give it.
        number: The number.
    """
    return number


@_lanewise
def where_above(a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector:
    """Choose by `a > b`, lane by lane.

    Args:
        a: A vector.
        b: A vector or a number, as the next two are.
        then: The result where `a` is the greater.
        otherwise: The result elsewhere, and where either is NaN.
    """
    above = a.builder.fcmp_ordered(">", a.value, a.wrap(b).value)
    return a.wrap(a.builder.select(above, a.wrap(then).value, a.wrap(otherwise).value))


@_lanewise
def clamp(x: Vector, limit: Vector) -> Vector:
    """Confine `x` to `[-limit, limit]`.

    Args:
        x: A vector.
        limit: A vector or a number, at least 0.
    """
    floor = x.wrap(limit) * -1
    return where_above(floor, x, floor, where_above(x, limit, limit, x))


@_lanewise
def relu(x: Vector) -> Vector:
    """`max(x, 0)`, which keeps a NaN.

    Args:
        x: A vector.
    """
    return where_above(x.wrap(0), x, 0, x)


@_lanewise
def sign(x: Vector) -> Vector:
    """1, -1, or else 0.

    Args:
        x: A vector.
    """
    return where_above(x, 0, 1, where_above(x.wrap(0), x, -1, 0))


def _exp_parts(x: _Traced) -> tuple[_Traced, _Traced]:
    """Return `s = 2^n` and `p = expm1(x - n ln 2)`, so that `exp(x) = s + s p`."""
    single = x.value.type.element == ir.FloatType()
    # In float32 the limit stops well short of subnormal numbers, which are slow.
    bits, mantissa, bias, degree, limit = (
        (32, 23, 127, 6, 60) if single else (64, 52, 1023, 13, 700)
    )
    x = clamp(x, limit)
    shifter = 1.5 * 2**mantissa + bias  # adding it rounds, and leaves n + bias in the low bits
    shifted = x * math.log2(math.e) + shifter
    n = shifted - shifter
    ln2_high, ln2_low = 0.693359375, -2.1219444005469057e-4  # n * ln2_high is exact
    remainder = x - n * ln2_high - n * ln2_low
    series = x.wrap(1 / math.factorial(degree))
    for power in range(degree - 1, 0, -1):
        series = series * remainder + 1 / math.factorial(power)

    integers = ir.VectorType(ir.IntType(bits), LANES)
    exponent = x.builder.shl(
        x.builder.bitcast(shifted.value, integers), ir.Constant(integers, [mantissa] * LANES)
    )
    return x.wrap(x.builder.bitcast(exponent, x.value.type)), series * remainder


@_lanewise
def exp(x: Vector) -> Vector:
    """`e^x`, with `x` confined to +-60 in float32 and +-700 in float64.

    Args:
        x: A vector.
    """
    s, p = _exp_parts(x)
    return s * p + s


@_lanewise
def expm1(x: Vector) -> Vector:
    """`exp(x) - 1`, which stays exact near 0.

    Args:
        x: A vector.
    """
    s, p = _exp_parts(x)
    return s * p + (s - 1)


@_lanewise
def sigmoid(x: Vector) -> Vector:
    """`1 / (1 + exp(-x))`.

    Args:
        x: A vector.
    """
    return x.wrap(1) / (exp(x * -1) + 1)
