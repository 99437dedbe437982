"""Source that gives a script a function: an import, or a copy of it with all that it needs from its module."""

import ast
import inspect
import re
import sys
import sysconfig
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from opdb.scripts.literals import literal

_OURS = ("opdb", "reference_impls", "pytest_njt")
_REGISTERS = re.compile(r"register|library|\.impl\b|custom_op")  # such a definition acts without being named
_SETS_UP = re.compile(rf"{_REGISTERS.pattern}|\.define\(|\bload|environ|sys\.path|\.config\.|torch\.backends")


def _is_text(node: ast.stmt) -> bool:
    return isinstance(getattr(node, "value", None), ast.Constant) and isinstance(node, ast.Expr)


def _one_module_each(node: ast.stmt) -> list[ast.stmt]:
    """`import torch, opdb` as two statements."""
    if not isinstance(node, ast.Import) or len(node.names) == 1:
        return [node]
    return [ast.copy_location(ast.Import([alias]), node) for alias in node.names]


def _names(node: ast.AST) -> set[str]:
    """The module's names that a statement may read."""
    found = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    if isinstance(node, ast.FunctionDef) and not any(isinstance(each, ast.Global) for each in ast.walk(node)):
        outside = [*node.decorator_list, node.args, *filter(None, [node.returns])]
        own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        own |= {e.id for e in ast.walk(node) if isinstance(e, ast.Name) and isinstance(e.ctx, ast.Store)}
        return (found - own).union(*map(_names, outside))
    return found


def _defines(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    stored = {e.id for e in ast.walk(node) if isinstance(e, ast.Name) and isinstance(e.ctx, ast.Store)}
    return stored.union(*(_defines(e) for e in ast.walk(node) if isinstance(e, ast.stmt) and e is not node))


def _imported(node: ast.stmt, module: ModuleType) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        package = (module.__package__ or "").rsplit(".", node.level - 1)[:1] if node.level else []
        return [".".join(filter(None, [*package, node.module]))]
    return []


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] in _OURS


@dataclass(frozen=True, eq=False)
class _Module:
    module: ModuleType
    lines: list[str]
    tree: ast.Module
    harness: set[str]  # the names that it has from opdb and pytest

    @cached_property
    def tainted(self) -> set[str]:
        """Those, and whatever is computed from them."""
        names = set(self.harness)
        for node in map(self.bare, self.tree.body):
            names |= _defines(node) if _names(node) & names else set()
        return names

    def is_registration(self, decorator: ast.expr) -> bool:
        """`@opdb.implements(...)`, also behind a function or a partial of the user's own."""
        definitions = [node for node in self.tree.body if _defines(node) & _names(decorator)]
        aliases = [
            part for node in definitions for part in (node.body if isinstance(node, ast.FunctionDef) else [node])
        ]
        is_alias = any("implements" in ast.unparse(node) and _names(node) & self.harness for node in aliases)
        return is_alias or bool(_names(decorator) & self.harness)

    def bare(self, node: Any) -> Any:
        if not getattr(node, "decorator_list", None) or _is_ours(self.module.__name__):
            return node
        kept = [each for each in node.decorator_list if not self.is_registration(each)]
        return ast.copy_location(type(node)(**{**dict(ast.iter_fields(node)), "decorator_list": kept}), node)

    def text(self, node: ast.stmt) -> str:
        decorators = "".join(f"@{ast.unparse(each)}\n" for each in getattr(node, "decorator_list", ()))
        if sum(each.lineno == node.lineno for each in self.tree.body) > 1:  # it shares its line
            return ast.unparse(node)
        return decorators + textwrap.dedent("".join(self.lines[node.lineno - 1 : node.end_lineno])).rstrip()

    def acts(self, node: ast.stmt) -> bool:
        """Whether a statement is there for its effect: it loads a library, registers an op or sets a variable."""
        if _is_ours(self.module.__name__) or _names(node) & self.tainted:
            return False
        if isinstance(node, ast.Import | ast.ImportFrom):
            return not _defines(node) & (_names(self.tree) | self.harness)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            return any(_REGISTERS.search(ast.unparse(each)) for each in node.decorator_list)
        return "__name__" not in _names(node) and bool(_SETS_UP.search(ast.unparse(node))) and not _is_text(node)


@cache
def _parsed(module: ModuleType) -> _Module:
    source = inspect.getsource(module)
    tree = ast.parse(source)
    tree.body = [each for node in tree.body for each in _one_module_each(node)]
    imports = [n for n in tree.body if any(_is_ours(name) or name == "pytest" for name in _imported(n, module))]
    return _Module(module, source.splitlines(keepends=True), tree, {name for n in imports for name in _defines(n)})


@dataclass
class Inliner:
    """Gathers statements, each once and in an order that runs."""

    statements: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # that hold the user's modules, where those aren't installed

    def _add(self, text: str) -> None:
        if text not in self.statements and text != "import torch":
            self.statements.append(text)

    def _locate(self, name: str) -> None:
        top = sys.modules.get(name.partition(".")[0])
        file = getattr(top, "__file__", None)
        if file is None or {"site-packages", "dist-packages"} & set(Path(file).parts):
            return
        if not file.startswith(sysconfig.get_path("stdlib")) and getattr(top, "__name__", "") != "torch":
            folder = str(Path(file).parents[1 if hasattr(top, "__path__") else 0])
            self.folders += [folder] * (folder not in self.folders)

    def copy(self, module: ModuleType, names: Iterable[str], skip: str = "") -> None:
        """The module's statements behind these names."""
        parsed, needed = _parsed(module), set(names)
        body = [parsed.bare(node) for node in parsed.tree.body if getattr(node, "name", None) != skip]
        kept = {index for index, node in enumerate(body) if parsed.acts(node)}
        while True:
            needed = needed.union(*(_names(body[index]) for index in kept))
            more = {index for index, node in enumerate(body) if _defines(node) & needed} - kept
            if not more:
                break
            kept |= more
        for node in (body[index] for index in sorted(kept)):
            sources = _imported(node, module)
            if isinstance(node, ast.ImportFrom):
                aliases = [each for each in node.names if (each.asname or each.name) in needed] or node.names
                is_imported = hasattr(sys.modules.get(sources[0]), "IMPORTED_BY_SCRIPTS")
                if _is_ours(sources[0]) and _is_ours(module.__name__) and not is_imported:
                    self.copy(sys.modules[sources[0]], [alias.name for alias in aliases])
                    continue
                self._add(ast.unparse(ast.ImportFrom(sources[0], aliases, 0)))
            else:
                self._add(ast.unparse(node) if isinstance(node, ast.Import) else parsed.text(node))
            for name in sources:
                self._locate(name)

    def function(self, function: Any, otherwise: str = "kernel") -> str:
        """Makes a function available, and returns what to call it by."""
        if str(getattr(function, "__module__", "")).startswith("torch._ops"):
            return f"torch.ops.{function}"
        unwrapped = inspect.unwrap(getattr(function, "_init_fn", function))  # a custom op holds its function
        module = sys.modules.get(getattr(unwrapped, "__module__", None) or "")
        name = getattr(unwrapped, "__name__", "")
        try:
            if isinstance(unwrapped, FunctionType) and module is not None and _is_copied(module, name, function):
                return self._copy_function(module, unwrapped, otherwise)
        except (OSError, TypeError, StopIteration):  # it has no source
            module = None
        if module is not None and getattr(module, name, None) is function:
            self._locate(module.__name__)
            self._add(f"from {module.__name__} import {name}")
            return name
        self._add(f"{otherwise} = ...  # no source was found: put {function!r} here")
        return otherwise

    def _copy_function(self, module: ModuleType, function: FunctionType, otherwise: str) -> str:
        parsed = _parsed(module)
        node = parsed.bare(next(_definitions(parsed.tree, function)))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not cells and any(getattr(each, "lineno", 0) == node.lineno for each in parsed.tree.body):
            alike = [each for each in parsed.tree.body if getattr(each, "name", None) == function.__name__]
            if len(alike) == 1:  # so that it keeps its place among what registers it
                self.copy(module, [function.__name__])
                return function.__name__
        self.copy(module, _names(node) - cells.keys(), skip=function.__name__)
        for name, cell in cells.items():
            value = cell.cell_contents
            if isinstance(value, ModuleType):
                self._add(f"import {value.__name__} as {name}")
            elif value is not function:
                source = self.function(value, name) if callable(value) else literal(value)
                if source != name:
                    self._add(f"{name} = {source}")
        is_lambda = isinstance(node, ast.Lambda)
        self._add(f"{otherwise} = {ast.unparse(node)}" if is_lambda else parsed.text(node))
        return otherwise if is_lambda else function.__name__


def _is_copied(module: ModuleType, name: str, function: object) -> bool:
    """A module that needs opdb or pytest can't be imported by a script that has neither."""
    is_importable = getattr(module, name, None) is function and module.__name__ not in ("__main__", "conftest")
    return not is_importable or _is_ours(module.__name__) or bool(_parsed(module).harness)


def _definitions(tree: ast.Module, function: FunctionType) -> Iterator[ast.AST]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda) and getattr(node, "name", "<lambda>") == function.__name__:
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            if first == function.__code__.co_firstlineno:
                yield node
