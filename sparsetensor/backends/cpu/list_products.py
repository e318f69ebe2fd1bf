"""The inner loops of the tiled products: each weight of a list picks a vector from a tile of the source."""

from .launch import helper
from .lists import GROUP, Lists
from .memory import Pointer, shift
from .vectors import Vector, add, add_sums, add_two_scaled, as_picked, partial_dot, pick


@helper
def product(total: Vector, zero: Vector, source: Pointer, lists: Lists, begin: int, end: int) -> Vector:
    """`total`, plus each weight times the vector that it picks."""
    picks, weights, other = lists.picks, lists.weights, zero
    for entry in range(begin, end, GROUP):  # Two sums, so that one need not wait for the other.
        a, b = pick(zero, source, picks[entry]), pick(zero, source, picks[entry + 1])
        total = add_two_scaled(total, shift(weights, entry), a, b)
        a, b = pick(zero, source, picks[entry + 2]), pick(zero, source, picks[entry + 3])
        other = add_two_scaled(other, shift(weights, entry + 2), a, b)
    return add(total, other)


@helper
def _two_weights(
    total: Vector, partner: Vector, source: Pointer, lists: Lists, entry: int
) -> tuple[Vector, Vector, Vector]:
    """The total with two more weights' terms, and the partial dot products of the vectors that they pick."""
    a, b = pick(total, source, lists.picks[entry]), pick(total, source, lists.picks[entry + 1])
    return (
        add_two_scaled(total, shift(lists.weights, entry), a, b),
        partial_dot(a, partner),
        partial_dot(b, partner),
    )


@helper
def product_and_sample(
    total: Vector, partner: Vector, source: Pointer, lists: Lists, begin: int, end: int
) -> Vector:
    """`product`, which also adds each picked vector's dot product with `partner` to that weight's sum.

    Backward needs both, and so reads each vector once.
    """
    other = as_picked(partner, source)
    for entry in range(begin, end, GROUP):  # Four dot products share the shuffles that add up their lanes.
        total, a, b = _two_weights(total, other, source, lists, entry)
        total, c, d = _two_weights(total, other, source, lists, entry + 2)
        add_sums(lists.sums, entry, (a, b, c, d))
    return total
