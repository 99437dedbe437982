"""A project may have a `reference_impls` of its own, ahead of ours on the path. Ours then shares its name."""

import importlib
import importlib.util
import pkgutil
from pathlib import Path

_NAME = "reference_impls"
_OURS = Path(__file__).resolve().parents[2] / _NAME


def share_name() -> None:
    """Adds our modules to that package, which stays the project's. Raises ImportError where they don't fit."""
    spec = importlib.util.find_spec(_NAME)
    if spec is None or (spec.origin and Path(spec.origin).resolve().parent == _OURS):
        return
    folders = list(spec.submodule_search_locations or ())
    place = folders[0] if folders else spec.origin
    problem = f"{place} hides pytest-njt's own {_NAME} package"
    try:
        theirs = importlib.import_module(_NAME)
    except (ImportError, AttributeError) as error:  # as it does if it uses opdb, which is half imported
        raise ImportError(f"{problem}, and importing it raised {error!r}; rename it", name=_NAME) from None
    taken = {*vars(theirs), *(each.name for each in pkgutil.iter_modules(folders))}
    if clashes := sorted(each.name for each in pkgutil.iter_modules([str(_OURS)]) if each.name in taken):
        raise ImportError(f"{problem}, and both have {', '.join(clashes)}; rename the package or those", name=_NAME)
    theirs.__path__ = [*folders, str(_OURS)]


share_name()
