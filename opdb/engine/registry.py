"""Looks ops up by name: those that ship in the database, those that users add, and each backend's versions of them."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata

from opdb.model.op import Op, User
from opdb.ops import ALL
from opdb.runtime.errors import UsageError, unknown_name

ENTRY_POINT_GROUP = "opdb.backends"

_SHIPPED = {op.name: op for op in ALL}
_added: dict[str | None, dict[str, Op]] = {}  # by backend and then by name; a user's own ops are under None
_listeners: list[Callable[[Op], None]] = []
# The function that registers each backend that ships. Like an entry point, it is imported only when it is asked for.
SHIPPED_BACKENDS = {"cuda-host": "opdb.backends.cuda_host:load"}


@cache
def _load_entry_points(name: str | None) -> None:
    """Import the installed backend with this name, which registers its kernels. Other backends stay unloaded."""
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        if entry_point.name == name:
            try:
                entry_point.load()
            except Exception as error:
                raise UsageError(f"backend {name!r} failed to load from {entry_point.value}: {error!r}") from error


def backends() -> list[str]:
    """Return the names of all backends, whether they are loaded yet or not."""
    installed = {entry_point.name for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP)}
    return sorted(installed | SHIPPED_BACKENDS.keys() | {name for name in _added if name is not None})


def _table(backend: str | None) -> dict[str, Op]:
    """Return a backend's ops by name, loading it if need be. For None, return the database's and the users' ops."""
    if backend is None:
        return _SHIPPED | _added[None] if None in _added else _SHIPPED
    _load_entry_points(backend)
    if backend not in _added and backend in SHIPPED_BACKENDS:
        pkgutil.resolve_name(SHIPPED_BACKENDS[backend])()
    if backend not in _added:
        problem = unknown_name("backend", backend, backends())
        if set(backends()) <= SHIPPED_BACKENDS.keys():
            raise UsageError(f"{problem} Of your own, none is registered with `opdb.implements`")
        raise problem
    return _added[backend]


def register(op: Op) -> Op:
    """Add an op to the database, and return it. It then gets every check that applies to it.

    This is for an op with sample families of its own. For most ops, `define` is simpler. Registering a name again
    replaces the earlier op, but the ops that ship with the database can't be replaced.

    Args:
        op: The op. It needs a name such as "mylib.neg", a function to call, a reference and a sample family.

    Example:
        >>> families = opdb.get("foreach.neg").families
        >>> opdb.register(opdb.Op("mylib.neg", torch._foreach_neg, opdb.per_tensor(torch.neg), families))
        Op('mylib.neg')
    """
    namespace, _, name = op.name.partition(".")
    if not (namespace.isidentifier() and name.replace(".", "_").isidentifier()):
        raise UsageError(f"an op's name reads <namespace>.<name>, such as 'mine.softmax', not {op.name!r}")
    if op.backend is None and op.name in _SHIPPED:
        raise UsageError(f"{op.name} is in the database already; to test your own kernel for it, use opdb.implements")
    if not op.variants or not op.families or (op.reference is None and op.inplace_reference is None):
        raise UsageError(f"{op.name} needs something to call, a reference and at least one sample family")
    op = op.having(owner=User()) if op.is_pytorchs else op  # it was made from one of the database's
    _added.setdefault(op.backend, {})[op.name] = op
    for tell in _listeners:
        tell(op)
    return op


@contextmanager
def telling(tell: Callable[[Op], None]) -> Iterator[None]:
    """Call `tell` with each op that is registered meanwhile."""
    _listeners.append(tell)
    try:
        yield
    finally:
        _listeners.remove(tell)


def users_ops() -> list[Op]:
    """Return the ops that users have added, without the backends' kernels."""
    return list(_added.get(None, {}).values())


def registered(name: str, backend: str) -> Op | None:
    """Return the op if the backend has registered it so far, or else None.

    Unlike `get`, this loads no entry point, so a backend can call it while it is being loaded.
    """
    return _added.get(backend, {}).get(name)


def get(name: str, backend: str | None = None) -> Op:
    """Return the op with this name. Calling the op calls the function under test.

    Args:
        name: The op's whole name, such as "foreach.add" or "jagged.softmax". `list_ops` lists them.
        backend: Return the op as this backend implements it, with only the samples that its kernels take.

    Raises:
        UsageError: There is no such op or backend. The message suggests the nearest name.

    Example:
        >>> opdb.get("foreach.neg")([torch.ones(2)])[0]
        tensor([-1., -1.])
    """
    table = _table(backend)
    if name not in table:
        raise unknown_name("op" if backend is None else f"op of backend {backend!r}:", name, table)
    return table[name]


def ops(backend: str | None = None) -> list[Op]:
    return list(_table(backend).values())
