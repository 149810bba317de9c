"""Pointers and SIMD loops over them, for a Numba kernel.

LLVM's own vectoriser leaves a short row scalar, as the row before it may overlap, and the many
versions that it makes of each loop double the time to compile. These are Numba intrinsics: a
kernel calls them without the first argument.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_LANES = 8


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """An address as a pointer. Its index is never checked, and may be negative.

    Args:
        address: An integer.
        like: A number of the type that lies there.
    """
    result = types.CPointer(like)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(address, like), generate


@intrinsic
def shifted(_: Any, start: Any, count: Any) -> Any:
    """A pointer to a later element.

    Args:
        start: A pointer.
        count: How many elements further on.
    """
    return start(start, types.intp), lambda _, builder, __, args: builder.gep(args[0], args[1:])


@intrinsic(prefer_literal=True)
def on_stack(_: Any, count: Any, like: Any) -> Any:
    """A pointer to room that lasts until the kernel returns.

    Args:
        count: How many numbers it holds, as a constant.
        like: A number of their type.
    """

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        room = ir.ArrayType(context.get_value_type(like), count.literal_value)
        with builder.goto_entry_block():
            return builder.bitcast(builder.alloca(room), room.element.as_pointer())

    return types.CPointer(like)(count, like), generate


def _loop(builder: Any, start: Any, stop: Any, step: int, body: Any) -> None:
    """Emit `body(i)` over a range, in a loop that LLVM neither unrolls nor vectorises."""
    with cgutils.for_range_slice(builder, start, stop, stop.type(step)) as (i, _):
        body(i)
        # An empty piece of assembly is a call that no pass sees through.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


@intrinsic
def gather(_: Any, out: Any, source: Any, offsets: Any, count: Any) -> Any:
    """`out[i] = source[offsets[i]]`.

    Args:
        out: A pointer to the results.
        source: A pointer to the numbers.
        offsets: A pointer to their indices.
        count: How many to read.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        out, source, offsets, count = args

        def body(i: Any) -> None:
            found = builder.gep(source, [builder.load(builder.gep(offsets, [i]))])
            builder.store(builder.load(found), builder.gep(out, [i]))

        _loop(builder, count.type(0), count, 1, body)

    return types.none(out, source, offsets, types.intp), generate


@intrinsic
def multiply_add(_: Any, out: Any, x: Any, y: Any, z: Any, count: Any) -> Any:
    """`out[i] = x[i] * y[i] + z[i]`, rounded after each operation.

    Args:
        out: A pointer to the results, which overlap no input.
        x: A pointer to the first factors.
        y: A pointer to the second.
        z: A pointer to the terms to add, or None.
        count: How many results there are.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        scalar, count = context.get_value_type(out.dtype), args[4]

        def loop(kind: Any, start: Any, stop: Any, step: int) -> None:
            def body(i: Any) -> None:
                def at(argument: int) -> Any:
                    return builder.bitcast(builder.gep(args[argument], [i]), kind.as_pointer())

                value = builder.fmul(builder.load(at(1), align=1), builder.load(at(2), align=1))
                if z != types.none:
                    value = builder.fadd(value, builder.load(at(3), align=1))
                builder.store(value, at(0), align=1)

            _loop(builder, start, stop, step, body)

        whole = builder.and_(count, count.type(-_LANES))
        loop(ir.VectorType(scalar, _LANES), count.type(0), whole, _LANES)
        loop(scalar, whole, count, 1)

    return types.none(out, x, y, z, types.intp), generate
