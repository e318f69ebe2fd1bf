"""The inner loops of the tiled products: each weight of a list picks a vector from a tile of the source."""

from .launch import helper
from .lists import GROUP, Lists
from .memory import Pointer
from .vectors import Vector, add, add_scaled, add_sums, as_picked, partial_dot, pick


@helper
def product(total: Vector, zero: Vector, source: Pointer, lists: Lists, begin: int, end: int) -> Vector:
    """`total`, plus each weight times the vector that it picks."""
    picks, weights, other = lists.picks, lists.weights, zero
    for entry in range(begin, end, GROUP):  # Two sums, so that one need not wait for the other.
        total = add_scaled(total, weights[entry], pick(zero, source, picks[entry]))
        other = add_scaled(other, weights[entry + 1], pick(zero, source, picks[entry + 1]))
        total = add_scaled(total, weights[entry + 2], pick(zero, source, picks[entry + 2]))
        other = add_scaled(other, weights[entry + 3], pick(zero, source, picks[entry + 3]))
    return add(total, other)


@helper
def product_and_sample(
    total: Vector, partner: Vector, source: Pointer, lists: Lists, begin: int, end: int
) -> Vector:
    """`product`, which also adds each picked vector's dot product with `partner` to that weight's sum.

    Backward needs both, and so reads each vector once.
    """
    picks, weights, other = lists.picks, lists.weights, as_picked(partner, source)
    for entry in range(begin, end, GROUP):  # Four dot products share the shuffles that add up their lanes.
        picked = pick(total, source, picks[entry])
        total, a = add_scaled(total, weights[entry], picked), partial_dot(picked, other)
        picked = pick(total, source, picks[entry + 1])
        total, b = add_scaled(total, weights[entry + 1], picked), partial_dot(picked, other)
        picked = pick(total, source, picks[entry + 2])
        total, c = add_scaled(total, weights[entry + 2], picked), partial_dot(picked, other)
        picked = pick(total, source, picks[entry + 3])
        total, d = add_scaled(total, weights[entry + 3], picked), partial_dot(picked, other)
        add_sums(lists.sums, entry, (a, b, c, d))
    return total
