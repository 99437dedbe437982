"""Parses a user's module, to find which of its statements a script needs and which only register kernels."""

import ast
import inspect
import re
import textwrap
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType
from typing import Any

_OURS = ("opdb", "reference_impls", "pytest_njt")
_REGISTERS = re.compile(r"register|library|\.impl\b|custom_op")  # such a decorator has an effect of its own
_SETS_UP = re.compile(rf"{_REGISTERS.pattern}|\.define\(|\bload|environ|sys\.path|\.config\.|torch\.backends")


def _is_text(node: ast.stmt) -> bool:
    return isinstance(getattr(node, "value", None), ast.Constant) and isinstance(node, ast.Expr)


def _one_module_each(node: ast.stmt) -> list[ast.stmt]:
    """Split a statement such as `import torch, opdb` into one for each module."""
    if not isinstance(node, ast.Import) or len(node.names) == 1:
        return [node]
    return [ast.copy_location(ast.Import([alias]), node) for alias in node.names]


def names_in(node: ast.AST) -> set[str]:
    """Return the module-level names that a statement may read."""
    found = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    if isinstance(node, ast.FunctionDef) and not any(isinstance(each, ast.Global) for each in ast.walk(node)):
        outside = [*node.decorator_list, node.args, *filter(None, [node.returns])]
        own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        own |= {e.id for e in ast.walk(node) if isinstance(e, ast.Name) and isinstance(e.ctx, ast.Store)}
        return (found - own).union(*map(names_in, outside))
    return found


def defined_by(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    stored = {e.id for e in ast.walk(node) if isinstance(e, ast.Name) and isinstance(e.ctx, ast.Store)}
    return stored.union(*(defined_by(e) for e in ast.walk(node) if isinstance(e, ast.stmt) and e is not node))


def imported_by(node: ast.stmt, module: ModuleType) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        package = (module.__package__ or "").rsplit(".", node.level - 1)[:1] if node.level else []
        return [".".join(filter(None, [*package, node.module]))]
    return []


def is_ours(name: str) -> bool:
    return name.partition(".")[0] in _OURS


@dataclass(frozen=True, eq=False)
class ParsedModule:
    module: ModuleType
    lines: list[str]
    tree: ast.Module
    harness: set[str]  # the names that it imports from opdb and pytest

    @cached_property
    def tainted(self) -> set[str]:
        """The names in `harness`, and all that are computed from them. A script can't have these."""
        names = set(self.harness)
        for node in map(self.bare, self.tree.body):
            names |= defined_by(node) if names_in(node) & names else set()
        return names

    @cached_property
    def loop_variables(self) -> set[str]:
        """The variables of the loops that register kernels. A script can't run those loops, so it gets the values."""
        loops = (node for node in self.tree.body if isinstance(node, ast.For) and names_in(node) & self.tainted)
        return {name for node in loops for name in defined_by(node) if name in vars(self.module)}

    def is_imported(self, decorator: ast.expr) -> bool:
        imports = (node for node in self.tree.body if isinstance(node, ast.Import | ast.ImportFrom))
        return any(defined_by(node) & names_in(decorator) for node in imports)

    def is_registration(self, decorator: ast.expr) -> bool:
        """Whether a decorator is `opdb.implements(...)` or the like, or the user's own wrapper around that."""
        definitions = [node for node in self.tree.body if defined_by(node) & names_in(decorator)]
        aliases = [
            part for node in definitions for part in (node.body if isinstance(node, ast.FunctionDef) else [node])
        ]
        is_alias = any("implements" in ast.unparse(node) and names_in(node) & self.harness for node in aliases)
        return is_alias or bool(names_in(decorator) & self.harness)

    def bare(self, node: Any) -> Any:
        """Return a definition without the decorators that register it with opdb."""
        if not getattr(node, "decorator_list", None) or is_ours(self.module.__name__):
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
        if is_ours(self.module.__name__) or names_in(node) & self.tainted:
            return False
        if isinstance(node, ast.Import | ast.ImportFrom):
            return not defined_by(node) & (names_in(self.tree) | self.harness)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            return any(_REGISTERS.search(ast.unparse(each)) for each in node.decorator_list)
        return "__name__" not in names_in(node) and bool(_SETS_UP.search(ast.unparse(node))) and not _is_text(node)


@cache
def parsed_module(module: ModuleType) -> ParsedModule:
    source = inspect.getsource(module)
    tree = ast.parse(source)
    tree.body = [each for node in tree.body for each in _one_module_each(node)]
    imports = [n for n in tree.body if any(is_ours(name) or name == "pytest" for name in imported_by(n, module))]
    return ParsedModule(
        module, source.splitlines(keepends=True), tree, {name for n in imports for name in defined_by(n)}
    )
