"""Splits a run into shards. The split depends on ids and costs alone: not on order, machine or hash seed."""

import heapq
import math
import zlib
from collections.abc import Mapping

_OVERHEAD = 0.002  # pytest's own seconds per case, which also keeps free cases from piling up in one shard


def costs(estimates: Mapping[str, float], measured: Mapping[str, float]) -> dict[str, float]:
    """Measured seconds where there are any; elsewhere the estimate, scaled to the machine that measured."""
    both = estimates.keys() & measured.keys()
    estimated_total = math.fsum(estimates[name] for name in both)
    measured_total = math.fsum(measured[name] for name in both)
    scale = measured_total / estimated_total if estimated_total and measured_total else 1.0
    return {name: measured.get(name, estimate * scale) for name, estimate in estimates.items()}


def assign(seconds: Mapping[str, float], count: int) -> dict[str, int]:
    """The shard, from 1, of each id: the dearest case that is left goes to the lightest shard."""
    microseconds = {name: round((cost + _OVERHEAD) * 1e6) for name, cost in seconds.items()}
    loads = [(0, shard) for shard in range(1, min(count, len(seconds)) + 1)]
    shards = {}
    for name in sorted(microseconds, key=lambda name: (-microseconds[name], name)):
        load, shards[name] = loads[0]
        heapq.heapreplace(loads, (load + microseconds[name], shards[name]))
    return shards


def by_hash(name: str, count: int) -> int:
    """The shard of a test whose cost is unknown: one of the user's own."""
    return zlib.crc32(name.encode(errors="replace")) % count + 1
