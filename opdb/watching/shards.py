"""Handles DTensors, such as FSDP2's parameters. Each rank checks a call on its own shards, if it needs no others."""

from collections.abc import Iterable, Sequence
from typing import Any

from opdb.runtime import torch_hooks
from opdb.runtime.errors import Unchecked
from opdb.watching.copies import mapped


def local(value: Any) -> Any:
    """Return nested arguments or results with each DTensor replaced by this rank's shard."""
    return mapped(torch_hooks.local, value)


def require_alike(rows: Iterable[Sequence[Any]]) -> None:
    """Raise `Unchecked` unless each rank can work on its own shards.

    Each of the `rows` has the tensors that are combined element by element, which must be sharded in the same way.
    """
    for row in rows:
        sharded = [each for each in row if torch_hooks.is_sharded(each)]
        if not sharded:
            continue
        layouts = {(each.shape, getattr(each, "placements", None)) for each in row if each.dim()}
        if len(layouts) > 1 or any(place.is_partial() for each in sharded for place in each.placements):
            raise Unchecked("no reference where DTensors have to be redistributed")
