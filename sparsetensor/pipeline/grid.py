"""The ranks as a grid of replicas, stages and shards, and the small collectives that coordinate them.

These collectives are built from messages on the channel, not from the transport's own collectives. A timeout
can then name the rank that has stalled, and a rank that fails can tell the others why. Every rank that takes
part in a collective must call it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from .p2p import Channel
from .p2p.channel import describe_error
from .p2p.trees import Message

_Value = TypeVar("_Value")
# Values that the ranks compare. Each key is the name that an error message uses for the value.
Facts = dict[str, Message]
# What ranks exchange in `Grid.agreement`: their facts, the first failure, and the first conflict, which is a
# key and the two different values. This is a plain tuple, because it is sent as a message.
_Report = tuple[Facts, str | None, tuple[str, object, object] | None]


class Grid:
    """This rank's place among the stages, the replicas and the shards of tensor parallelism.

    Args:
        channel: this rank's channel.
        places: an array of all ranks, indexed by replica, stage and shard. By default, each rank is a
            replica.
    """

    def __init__(self, channel: Channel, places: np.ndarray | None = None) -> None:
        self.channel, self.rank = channel, channel.rank
        self.places = np.arange(channel.size).reshape(-1, 1, 1) if places is None else places
        self.replicas, self.stages, self.shards = self.places.shape
        self.replica, self.stage, self.shard = self.place_of(self.rank)
        self.is_first, self.is_last = self.stage == 0, self.stage == self.stages - 1

    def place_of(self, rank: int) -> list[int]:
        """Return a rank's replica, stage and shard."""
        return np.argwhere(self.places == rank)[0].tolist()  # type: ignore[no-any-return]

    def ranks(
        self, stages: Iterable[int], replicas: Iterable[int] | None = None, shard: int | None = None
    ) -> list[int]:
        """Return the ranks that hold these stages. The defaults are all replicas, and this rank's shard."""
        replicas = list(range(self.replicas) if replicas is None else replicas)
        shard = self.shard if shard is None else shard
        return [int(self.places[replica, stage, shard]) for stage in stages for replica in replicas]

    def neighbour(self, offset: int) -> int:
        """Return the rank of the previous stage if `offset` is -1, or of the next stage if it is 1."""
        return int(self.places[self.replica, self.stage + offset, self.shard])

    def partners(self) -> list[int]:
        """Return the tensor-parallel ranks of this stage, including this rank."""
        return self.places[self.replica, self.stage].tolist()  # type: ignore[no-any-return]

    def of_shard(self, fact: str) -> str:
        """Return a key for `agreement` that is compared only among ranks with the same shard index."""
        return fact if self.shards == 1 else f"{fact} (shard {self.shard})"

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Close the channel if the block raises, which passes the error on to the other ranks.

        Use it around work that would leave the other ranks waiting if it failed.
        """
        try:
            yield
        except BaseException as error:
            self.channel._close(error)
            raise

    def reduce(
        self, value: _Value, combine: Callable[[_Value, _Value], _Value], ranks: Sequence[int] | None = None
    ) -> _Value:
        """Combine the values of `ranks`, by default of all ranks, and return the result on each of them.

        The values are combined in the order of `ranks` along a binomial tree, and every rank gets a bitwise
        identical result.
        """
        ranks = range(self.channel.size) if ranks is None else ranks
        place = ranks.index(self.rank)
        step, children = 1, []
        with self.closing_on_error():
            while step < len(ranks) and not place & step:
                if place + step < len(ranks):
                    children.append(ranks[place + step])
                    value = combine(value, self.channel.receive(children[-1]).wait())
                step *= 2
            if place:
                self.channel._send(value, ranks[place - step], cache_masks=False)
                value = self.channel.receive(ranks[place - step]).wait()
            for request in [self.channel._send(value, child, cache_masks=False) for child in children[::-1]]:
                request.wait()
        return value

    def all_gather(self, value: _Value) -> list[_Value]:
        """Return every rank's value, in the order of the ranks."""
        return self.reduce([value], list.__add__)

    def broadcast(self, value: Message, ranks: Sequence[int] | None = None) -> Message:
        """Return the value of the first of `ranks`, by default of rank 0, on each of them."""
        source = 0 if ranks is None else ranks[0]
        return self.reduce(value if self.rank == source else None, lambda first, _: first, ranks)

    @contextmanager
    def agreement(self, explain: Callable[[str, object, object], Exception] | None = None) -> Iterator[Facts]:
        """Run a block on every rank. If it raises on any rank, all ranks raise, and the channel stays open.

        The block may put facts into the yielded dict. Afterwards, the dict also holds the other ranks' facts.
        If two ranks give different values for one key, every rank raises `explain(key, one_value,
        other_value)`.
        """
        facts: Facts = {}
        error = None
        try:
            yield facts
        except Exception as caught:
            error = caught
        failure = None if error is None else f"rank {self.rank} failed: {describe_error(error)}"
        report: _Report = (facts if error is None else {}, failure, None)
        all_facts, failure, conflict = self.reduce(report, _merge_reports)
        if failure is not None:
            raise error or RuntimeError(failure)
        if conflict is not None:
            raise (explain or disagreement)(*conflict)
        facts.update(all_facts)


def _merge_reports(ours: _Report, theirs: _Report) -> _Report:
    """Join two ranks' facts, and keep the first failure and the first conflict."""
    (our_facts, our_failure, our_conflict), (their_facts, their_failure, their_conflict) = ours, theirs
    conflicts = (
        (key, our_facts[key], value)
        for key, value in their_facts.items()
        if our_facts.get(key, value) != value
    )
    conflict = our_conflict or their_conflict or next(conflicts, None)
    return their_facts | our_facts, our_failure or their_failure, conflict


def disagreement(key: str, one: object, other: object, advice: str = "") -> Exception:
    """Return the error for a fact on which two ranks differ."""
    return ValueError(f"the ranks differ in {key}: {one} on one, and {other} on another{advice}")
