"""Makes a function available to a script: by an import, or else by a copy of it and of all that it needs."""

import ast
import copy
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from opdb.scripts.literals import literal, tensor_literal
from opdb.scripts.modules import ParsedModule, defined_by, imported_by, is_ours, names_in, parsed_module


@dataclass
class Inliner:
    """Gathers the imports and definitions that a script needs, each once and in an order in which they can run."""

    statements: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # to add to `sys.path`, for modules that aren't installed
    _rebuilt: dict[int, tuple[object, str]] = field(default_factory=dict)  # by id: a function, and its name here

    def _add(self, text: str) -> None:
        if text not in self.statements and text != "import torch":
            self.statements.append(text)

    def _locate(self, name: str) -> None:
        """Note the folder of a module, if a script couldn't import it without that."""
        top = sys.modules.get(name.partition(".")[0])
        file = getattr(top, "__file__", None)
        if file is None or {"site-packages", "dist-packages"} & set(Path(file).parts):
            return
        if not file.startswith(sysconfig.get_path("stdlib")) and getattr(top, "__name__", "") != "torch":
            folder = str(Path(file).parents[1 if hasattr(top, "__path__") else 0])
            self.folders += [folder] * (folder not in self.folders)

    def copy(self, module: ModuleType, names: Iterable[str], skip: str = "") -> None:
        """Copy the statements of a module that define these names, and those that they depend on, except `skip`."""
        parsed, needed = parsed_module(module), set(names)
        body = [parsed.bare(node) for node in parsed.tree.body if getattr(node, "name", None) != skip]
        kept = {index for index, node in enumerate(body) if parsed.acts(node)}
        while True:
            needed = needed.union(*(names_in(body[index]) for index in kept))
            more = {index for index, node in enumerate(body) if defined_by(node) & needed} - kept
            if not more:
                break
            kept |= more
        for node in (body[index] for index in sorted(kept)):
            sources = imported_by(node, module)
            if isinstance(node, ast.ImportFrom):
                aliases = [each for each in node.names if (each.asname or each.name) in needed] or node.names
                is_imported = hasattr(sys.modules.get(sources[0]), "IMPORTED_BY_SCRIPTS")
                if is_ours(sources[0]) and is_ours(module.__name__) and not is_imported:
                    self.copy(sys.modules[sources[0]], [alias.name for alias in aliases])
                    continue
                self._add(ast.unparse(ast.ImportFrom(sources[0], aliases, 0)))
            else:
                self._add(ast.unparse(node) if isinstance(node, ast.Import) else parsed.text(node))
            for name in sources:
                self._locate(name)

    def value(self, value: Any, otherwise: str) -> str:
        """Return source for a value that a kernel holds, such as a default or a closure's variable.

        `otherwise` is the name to give a function that has none of its own.
        """
        if isinstance(value, ModuleType):
            self._add(f"import {value.__name__}")
            return value.__name__
        if isinstance(value, torch.Tensor):
            return tensor_literal(value.cpu(), str(value.device))
        if type(value) is dict:
            return "{" + ", ".join(f"{key!r}: {self.value(item, otherwise)}" for key, item in value.items()) + "}"
        if type(value) in (list, tuple):
            items = ", ".join(self.value(item, otherwise) for item in value)
            return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
        return self.function(value, otherwise) if callable(value) else literal(value)

    def _unused(self, name: str) -> str:
        taken = {each for _, each in self._rebuilt.values()}
        return next(each for each in (name, *(f"{name}_{n}" for n in range(2, len(taken) + 3))) if each not in taken)

    def _bind(self, function: object, name: str, source: Callable[[], str]) -> str:
        self._rebuilt[id(function)] = function, (name := self._unused(name))
        self._add(f"{name} = {source()}")
        return name

    def function(self, function: Any, otherwise: str = "kernel") -> str:
        """Make a function available to the script, and return its name there, which is `otherwise` if it has none."""
        if id(function) in self._rebuilt:
            return self._rebuilt[id(function)][1]
        if str(getattr(function, "__module__", "")).startswith("torch._ops"):
            return f"torch.ops.{function}"
        if isinstance(function, partial):
            self._add("import functools")
            words = [self.value(each, "function") for each in (function.func, *function.args)]
            words += [f"{key}={self.value(each, key)}" for key, each in function.keywords.items()]
            return self._bind(function, otherwise, lambda: f"functools.partial({', '.join(words)})")
        if isinstance(function, MethodType):
            return self._bind(function, otherwise, lambda: f"{self._instance(function.__self__)}.{function.__name__}")
        try:
            if (name := self._from_source(function, otherwise)) is not None:
                return name
        except (OSError, TypeError, StopIteration):  # it has no source
            return self._bind(function, otherwise, lambda: f"...  # no source was found: put {function!r} here")
        name = getattr(function, "__name__", "")
        if getattr(torch.Tensor, name, None) is function:
            return f"torch.Tensor.{name}"
        module = sys.modules.get(getattr(function, "__module__", None) or "")
        if module is not None and getattr(module, name, None) is function:
            self._locate(module.__name__)
            self._add(f"from {module.__name__} import {name}")
            return name
        if not name and hasattr(function, "__dict__"):
            return self._instance(function, otherwise)
        return self._bind(function, otherwise, lambda: f"...  # no source was found: put {function!r} here")

    def _instance(self, holder: object, otherwise: str = "holder") -> str:
        """Add statements that rebuild an object from its class and attributes, and return its name."""
        if isinstance(holder, type):
            return self.function(holder)
        kind, attributes = self.function(type(holder)), self.value(dict(vars(holder)), "attribute")
        name = self._bind(holder, otherwise, lambda: f"object.__new__({kind})")
        self._add(f"vars({name}).update({attributes.replace('OrderedDict()', '{}')})")
        return name

    def _from_source(self, function: Any, otherwise: str) -> str | None:
        """Copy a function's source and return its name, or return None if the script can import it."""
        inner = inspect.unwrap(getattr(function, "_init_fn", function))  # a custom op holds its function
        module = sys.modules.get(getattr(inner, "__module__", None) or "")
        name = getattr(inner, "__name__", "")
        if not isinstance(inner, FunctionType | type) or module is None or not _is_copied(module, name, function):
            return None
        parsed = parsed_module(module)
        definitions = [node for node in parsed.tree.body if name in defined_by(node)]
        is_plain = len(definitions) == 1 and isinstance(definitions[0], ast.FunctionDef | ast.ClassDef)
        is_held = getattr(module, name, None) is function or hasattr(function, "_init_fn")
        if is_plain and is_held and not names_in(parsed.bare(definitions[0])) & parsed.loop_variables:
            self.copy(module, [name])  # so that it keeps its place among what registers it
            return name
        if isinstance(inner, type):
            raise OSError("a class within a function")
        own = sys.modules.get(function.__globals__.get("__name__", "")) if isinstance(function, FunctionType) else None
        if own is not None and own.__name__.partition(".")[0] != "torch":
            return self._rebuild(parsed_module(own), function, function, otherwise)
        return self._rebuild(parsed, inner, function, otherwise)

    def _rebuild(self, parsed: ParsedModule, function: FunctionType, wrapped: object, otherwise: str) -> str:
        """Define a function anew from its source, with the present values of its defaults and closure.

        `wrapped` is what its decorators made of it. If that is another object, the imported decorators are kept.
        """
        node = copy.deepcopy(next(_definitions(parsed.tree, function)))
        name = self._unused(getattr(node, "name", otherwise))
        self._rebuilt[id(wrapped)] = wrapped, name

        def expression(value: object) -> ast.expr:
            return ast.parse(self.value(value, "default"), mode="eval").body

        node.args.defaults = list(map(expression, function.__defaults__ or ()))
        defaults = function.__kwdefaults__ or {}
        node.args.kw_defaults = [
            expression(defaults[a.arg]) if a.arg in defaults else None for a in node.args.kwonlyargs
        ]
        if isinstance(node, ast.FunctionDef):
            below = list(takewhile(lambda each: not parsed.is_registration(each), reversed(node.decorator_list)))[::-1]
            node.decorator_list = [each for each in below if wrapped is not function and parsed.is_imported(each)]
        held = {
            key: cell.cell_contents
            for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        }
        held |= {key: function.__globals__[key] for key in sorted(names_in(node) & parsed.loop_variables - held.keys())}
        own_name = getattr(node, "name", "")
        held = {key: value for key, value in held.items() if key != own_name}
        self.copy(parsed.module, names_in(node) - held.keys(), skip=own_name)
        sources = ", ".join(self.value(value, key) for key, value in held.items())
        if isinstance(node, ast.Lambda):
            self._add(
                f"{name} = "
                + (f"(lambda {', '.join(held)}: {ast.unparse(node)})({sources})" if held else ast.unparse(node))
            )
        elif held or name != own_name:
            body = textwrap.indent(f"{ast.unparse(node)}\nreturn {own_name}", "    ")
            self._add(f"def make_{name}({', '.join(held)}):\n{body}")
            self._add(f"{name} = make_{name}({sources})")
        else:
            self._add(ast.unparse(node))
        return name


def _is_copied(module: ModuleType, name: str, function: object) -> bool:
    """Whether a script needs a copy of the function, as it can't be imported, or not without opdb or pytest."""
    is_importable = getattr(module, name, None) is function and module.__name__ not in ("__main__", "conftest")
    return not is_importable or is_ours(module.__name__) or bool(parsed_module(module).harness)


def _definitions(tree: ast.Module, function: FunctionType) -> Iterator[ast.FunctionDef | ast.Lambda]:
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.FunctionDef | ast.Lambda)
            and getattr(node, "name", "<lambda>") == function.__code__.co_name
        ):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            if first == function.__code__.co_firstlineno:
                yield node
