"""Dynamo with nothing cached and nothing hidden."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from opdb.runtime.torch_private import compiler_trace_logger, patched_dynamo_config


@contextmanager
def strict_dynamo(*, suppress_errors: bool = False) -> Iterator[None]:
    """Resets Dynamo before and after the block. Within it a compiler error is raised, with no fallback to eager."""
    with _unobserved_trace():
        torch.compiler.reset()
        try:
            # A stance such as "force_eager" would leave nothing compiled, and so nothing tested.
            with patched_dynamo_config(suppress_errors=suppress_errors), torch.compiler.set_stance("default"):
                yield
        finally:
            torch.compiler.reset()


@contextmanager
def _unobserved_trace() -> Iterator[None]:
    """Log capture makes torch render every graph for its trace, and fills a failure with blank records."""
    logger = compiler_trace_logger()
    foreign = [handler for handler in logger.handlers if not type(handler).__module__.startswith("torch.")]
    for handler in foreign:
        logger.removeHandler(handler)
    try:
        yield
    finally:
        for handler in foreign:
            logger.addHandler(handler)
