"""Imports torch and its compiler, quickly and without a word."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Importing torch makes no garbage, but spends a tenth of its time on looking for some."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what torch warns of as it is imported must not trip -W error
            yield
    finally:
        if not gc.get_freeze_count():  # into the oldest generation, or the next collection would scan it all
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextmanager
def importing_opdb() -> Iterator[None]:
    """Under pytest, where a project's own `reference_impls` can be in the way."""
    import pytest  # the command line does without

    try:
        with importing():
            yield
    except ImportError as error:
        if error.name != "reference_impls":
            raise
        raise pytest.UsageError(str(error)) from None


def import_compiler() -> None:
    """Jagged ops import Dynamo, which takes a second or two."""
    from opdb.runtime import torch_private

    with importing():
        torch_private.import_compiler()
