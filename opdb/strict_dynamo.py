"""Dynamo with nothing cached and nothing hidden."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from opdb.torch_private import patched_dynamo_config


@contextmanager
def strict_dynamo(*, suppress_errors: bool = False) -> Iterator[None]:
    """Resets Dynamo before and after the block. Within it a compiler error is raised, with no fallback to eager."""
    torch.compiler.reset()
    try:
        # A stance such as "force_eager" would leave nothing compiled, and so nothing tested.
        with patched_dynamo_config(suppress_errors=suppress_errors), torch.compiler.set_stance("default"):
            yield
    finally:
        torch.compiler.reset()
