"""Which records a shard or a lane gets in an epoch.

Every lane fills as many rows as the others, so one that always kept fewer records would repeat them sooner.
Lanes therefore get other records in each epoch. Stored positions rely on these choices never changing.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipeline.data.keys import Index, as_array, hash_with
from pipeline.data.randomness import stable


class Deal(NamedTuple):
    """Gives shard `shard` one record of each group of `shards` consecutive records.

    Without a `salt`, the shards take them in turn. With one, each group begins at a shard that a hash picks,
    so that no pattern in the records favours a shard. With salt 0, the first group begins at shard 0.
    If there are fewer records than shards, a shard has none with some salts.
    """

    shard: int
    shards: int
    salt: int | None = None

    def numbers(self, groups: range) -> Index:
        """The number of this shard's record in each of `groups`."""
        if self.salt is None:
            last = (groups.stop - 1) * self.shards + self.shard
            return range(groups.start * self.shards + self.shard, last + 1, self.shards)
        each = as_array(groups)
        hashes = hash_with(hash_with(np.uint64(0), range(self.salt, self.salt + 1)), each)
        turns = np.where(each + self.salt > 0, (hashes % np.uint64(self.shards)).astype(np.int64), 0)
        return np.asarray(each * self.shards + (turns + self.shard) % self.shards)

    def length(self, total: int) -> int:
        """How many of the first `total` records are this shard's."""
        whole = total // self.shards
        return whole + int(self.numbers(range(whole, whole + 1))[0] < total)

    def among(self, first: int, count: int, start: int = 0) -> Index:
        """This shard's indexes, from `start` on, among `count` records that are numbered from `first`."""
        if self.salt is None:
            return range(start + (self.shard - first - start) % self.shards, count, self.shards)
        groups = range(self.length(first + start), self.length(first + count))
        return np.asarray(as_array(self.numbers(groups)) - first)


def rotated(lane: int, lanes: int, epoch: int) -> int:
    """Which of `lanes` fixed shares of the data a lane reads in `epoch`. It reads all in `lanes` epochs.

    Their order is random, or a lane that is an epoch ahead would repeat its neighbour's records for ever.
    """
    cycle, step = divmod(epoch, lanes)
    offsets = stable("shares", cycle).permutation(lanes)
    return int(lane + offsets[step] - offsets[0]) % lanes
