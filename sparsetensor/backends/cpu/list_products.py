"""The inner loops of the tiled products: each weight of a list multiplies one vector of a source tile."""

from .compiling import helper
from .features import HAS_AVX512
from .lists import LIST_STEP, Lists
from .memory import shift
from .numba_types import Pointer, Vector
from .vectors import add, add_scaled, add_sums, add_two_scaled, as_picked, partial_dot, pick


@helper
def spmm(total: Vector, zero: Vector, source: Pointer, lists: Lists, begin: int, end: int) -> Vector:
    """Return `total + sum(weights[e] * source[picks[e]] for e)`, over the entries from `begin` to `end`."""
    picks, weights, other = lists.picks, lists.weights, zero
    for entry in range(begin, end, LIST_STEP):  # Two accumulators, so that their additions can overlap.
        a, b = pick(zero, source, picks[entry]), pick(zero, source, picks[entry + 1])
        total = add_two_scaled(total, shift(weights, entry), a, b)
        a, b = pick(zero, source, picks[entry + 2]), pick(zero, source, picks[entry + 3])
        other = add_two_scaled(other, shift(weights, entry + 2), a, b)
    return add(total, other)


@helper
def _two_weights_at_once(
    total: Vector, other_operand: Vector, source: Pointer, lists: Lists, entry: int
) -> tuple[Vector, Vector, Vector]:
    """Add two weights' terms to the total. Also return their vectors' `partial_dot` with the operand."""
    a, b = pick(total, source, lists.picks[entry]), pick(total, source, lists.picks[entry + 1])
    return (
        add_two_scaled(total, shift(lists.weights, entry), a, b),
        partial_dot(a, other_operand),
        partial_dot(b, other_operand),
    )


@helper
def _two_weights_in_turn(
    total: Vector, other_operand: Vector, source: Pointer, lists: Lists, entry: int
) -> tuple[Vector, Vector, Vector]:
    """Give the same results, but finish with one vector before loading the other."""
    a = pick(total, source, lists.picks[entry])
    total, first_dot = add_scaled(total, lists.weights[entry], a), partial_dot(a, other_operand)
    b = pick(total, source, lists.picks[entry + 1])
    return add_scaled(total, lists.weights[entry + 1], b), first_dot, partial_dot(b, other_operand)


# AVX-512's dot product needs both vectors at once. AVX2 has too few registers to hold them.
_two_weights = _two_weights_at_once if HAS_AVX512 else _two_weights_in_turn


@helper
def spmm_and_sddmm(
    total: Vector, other_operand: Vector, source: Pointer, lists: Lists, begin: int, end: int
) -> Vector:
    """Return `spmm`, and also do `sums[e] += dot(source[picks[e]], other_operand)` for each entry.

    The backward pass needs both results, and computing them together reads each vector only once.
    """
    operand = as_picked(other_operand, source)
    # Four dot products share the shuffles that add up their lanes.
    for entry in range(begin, end, LIST_STEP):
        total, a, b = _two_weights(total, operand, source, lists, entry)
        total, c, d = _two_weights(total, operand, source, lists, entry + 2)
        add_sums(lists.sums, entry, (a, b, c, d))
    return total
