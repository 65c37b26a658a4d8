"""A whole row as LLVM vectors, so that it lives in registers.

Rows take `+ - * /` with each other and with numbers, and a row of width one broadcasts, as a
`[rows, 1]` tensor does. LLVM maps the vectors to whichever ones the processor has.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AttributeTemplate, bound_function, infer_getattr
from numba.extending import intrinsic, models, register_model, type_callable

from serrate.kernels.cpu.simd import shuffle, splat
from serrate.kernels.intrinsics import F32, I32, Builder, Value, call_llvm, llvm_function

BLOCK = 16  # values in a vector: LLVM takes many seconds over one as long as a wide row
WIDEST = 2048  # wider rows take too long to compile, and go to the reference
FUSED = ["contract"]  # allows multiply-add, and nothing that would reorder a sum


def blocks_of(width: int) -> list[tuple[int, int]]:
    """The start and size of each block."""
    return [(start, min(BLOCK, width - start)) for start in range(0, width, BLOCK)]


class Row(types.Type):  # type: ignore[misc]
    def __init__(self, sizes: Iterable[int]) -> None:
        self.sizes = tuple(sizes)
        self.width = sum(self.sizes)
        self.llvm = ir.LiteralStructType([ir.VectorType(F32, size) for size in self.sizes])
        # Numba tells types apart by name. Only the last blocks may be short, and those are alike.
        super().__init__(f"Row{self.width}_{len(self.sizes)}_{self.sizes[-1]}")

    @staticmethod
    def of(width: int) -> "Row":
        return Row(size for _, size in blocks_of(width))


@register_model(Row)
class RowModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, row: Row) -> None:
        super().__init__(manager, row, row.llvm)


def pack(builder: Builder, vectors: Sequence[Any]) -> Any:
    return cgutils.make_anonymous_struct(builder, vectors)


def unpack(builder: Builder, row: Any) -> list[Any]:
    return [builder.extract_value(row, index) for index in range(len(row.type.elements))]


def _number(context: Any, builder: Builder, value: Any, kind: Any) -> Any:
    if isinstance(kind, Row):
        return builder.extract_element(builder.extract_value(value, 0), I32(0))
    return context.cast(builder, value, kind, types.float32)


def _spread(context: Any, builder: Builder, value: Any, kind: Any, row: Row) -> list[Any]:
    if kind == row:
        return unpack(builder, value)
    number = _number(context, builder, value, kind)
    vectors = {size: splat(builder, number, size) for size in set(row.sizes)}
    return [vectors[size] for size in row.sizes]


def _define_arithmetic(operation: Any, instruction: str) -> None:
    def result(left: Any, right: Any) -> Row | None:
        rows = [side for side in (left, right) if isinstance(side, Row)]
        if rows and all(isinstance(side, Row | types.Number) for side in (left, right)):
            return max(rows, key=lambda row: row.width)
        return None

    def emit(context: Any, builder: Builder, signature: Any, args: Any) -> Any:
        row, name, (left, right) = signature.return_type, instruction, args
        left_type, right_type = signature.args
        if name == "fdiv" and right_type != row:
            # One division and many products cost less than many divisions.
            right = builder.fdiv(F32(1), _number(context, builder, right, right_type))
            name, right_type = "fmul", types.float32
        pairs = zip(
            _spread(context, builder, left, left_type, row),
            _spread(context, builder, right, right_type, row),
            strict=True,
        )
        return pack(builder, [getattr(builder, name)(*pair, flags=FUSED) for pair in pairs])

    type_callable(operation)(lambda _: lambda left, right: result(left, right))
    for sides in ((Row, Row), (Row, types.Number), (types.Number, Row)):
        lower_builtin(operation, *sides)(emit)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")


@type_callable(operator.gt)
def _type_greater(context: Any) -> Any:
    return lambda left, right: types.boolean if left == Row.of(1) else None


@lower_builtin(operator.gt, Row, types.Number)
def _greater(context: Any, builder: Builder, signature: Any, args: Any) -> Any:
    sides = (_number(context, builder, *side) for side in zip(args, signature.args, strict=True))
    return builder.fcmp_ordered(">", *sides)


@infer_getattr
class _Methods(AttributeTemplate):  # type: ignore[misc]
    key = Row

    @bound_function("row.sqrt")
    def resolve_sqrt(self, row: Row, args: Any, keywords: Any) -> Any:
        return row()

    @bound_function("row.where")
    def resolve_where(self, row: Row, args: Any, keywords: Any) -> Any:
        return row(types.boolean, types.float32)


@lower_builtin("row.sqrt", Row)
def _sqrt(context: Any, builder: Builder, signature: Any, args: Any) -> Any:
    vectors = unpack(builder, args[0])
    roots = [call_llvm(builder, f"llvm.sqrt.v{v.type.count}f32", v.type, v) for v in vectors]
    return pack(builder, roots)


@lower_builtin("row.where", Row, types.boolean, types.float32)
def _where(context: Any, builder: Builder, signature: Any, args: Any) -> Any:
    others = _spread(context, builder, args[2], types.float32, signature.return_type)
    pairs = zip(unpack(builder, args[0]), others, strict=True)
    return pack(builder, [builder.select(args[1], *pair) for pair in pairs])


@intrinsic(prefer_literal=True)
def zeros(_: Any, width: Any) -> Any:
    row = Row.of(width.literal_value)
    return row(width), lambda *_: row.llvm(None)


def _dot(builder: Builder, left: Any, right: Any) -> Any:
    """Add in a fixed tree, whatever the processor's vector width."""
    pairs = zip(unpack(builder, left), unpack(builder, right), strict=True)
    terms = [builder.fmul(*pair, flags=FUSED) for pair in pairs]
    size = 1 << (terms[0].type.count - 1).bit_length()
    terms = [shuffle(builder, t, (min(i, t.type.count) for i in range(size))) for t in terms]
    while len(terms) > 1:
        terms = [*terms[2:], builder.fadd(*terms[:2], flags=FUSED)]
    total = terms[0]
    while size := size // 2:
        halves = (shuffle(builder, total, range(start, start + size)) for start in (0, size))
        total = builder.fadd(*halves)
    return builder.extract_element(total, I32(0))


dot = llvm_function(types.float32)(_dot)


@llvm_function(Row.of(1))
def mean_square(builder: Builder, row: Value) -> Value:
    width = sum(vector.count for vector in row.type.elements)
    return pack(builder, [splat(builder, builder.fmul(_dot(builder, row, row), F32(1 / width)), 1)])
