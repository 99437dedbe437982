"""A script that repeats a finding: its parts, and how they are put together."""

import re
import sys
import textwrap
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from opdb.scripts import helpers
from opdb.scripts.inline import Inliner

_MODULE = "_opdb_script"


@dataclass
class Script:
    """The parts of a script. `text` joins them into a file, and `run` tries them in this process."""

    title: str
    fills_empty: bool = False  # whether `torch.empty` fills its memory, to show output that was never written
    kernel: Inliner = field(default_factory=Inliner)
    live: dict[str, Any] = field(default_factory=dict)  # what `kernel` defines, as this process has it
    copied: Inliner = field(default_factory=Inliner)  # the functions that are copied from opdb
    settings: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)

    def _own_blocks(self) -> list[str]:
        body = "\n".join(self.body)
        self.copied.copy(helpers, re.findall(r"(\w+)\(", body))
        return [*["import base64"] * ("base64." in body), *self.copied.statements]

    def run(self) -> None:
        """Run the script's body with the kernel that is already loaded, since its module may not run twice safely."""
        source = "\n".join([*self._own_blocks(), *self.body])
        module = sys.modules[_MODULE] = ModuleType(_MODULE)  # Dynamo imports the module of what it traces
        vars(module).update(self.live, torch=torch)
        try:
            exec(compile(source, "<script>", "exec", dont_inherit=True), vars(module))
        finally:
            del sys.modules[_MODULE]

    def text(self, note: str = "") -> str:
        header = "\n".join(f"# {line}".rstrip() for line in "\n".join(filter(None, [self.title, note])).splitlines())
        header = re.sub("coding(?=[:=])", "coding ", header)  # or Python takes an error's text for the file's encoding
        paths = [f"sys.path.insert(0, {folder!r})  # the kernel's own modules" for folder in self.kernel.folders]
        fill = ["torch.use_deterministic_algorithms(True, warn_only=True)  # marks memory that is never written"]
        blocks = [*["import sys"] * bool(paths), "import torch", *paths, *self.kernel.statements, *self._own_blocks()]
        blocks.sort(key=lambda each: not each.startswith("from __future__"))
        text = header + "\n"
        previous = ""
        # Imports can go first, unless something has to be set before one of them.
        is_ordered = any(re.search(r"environ|sys\.path", block) for block in blocks)
        for block in sorted(dict.fromkeys(blocks), key=lambda each: is_ordered or not _is_import(each)):
            is_spaced = any(each.startswith(("def ", "class ", "@")) for each in (previous, block))
            text += "\n" * (2 * is_spaced) + block + "\n"
            previous = block
        gap = "\n\n" if previous.startswith(("def ", "class ", "@")) else "\n"
        return text + gap + "\n".join([*self.settings, *fill * self.fills_empty, *self.body]) + "\n"


def _is_import(statement: str) -> bool:
    return statement.startswith(("import ", "from "))


def indented(lines: list[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")
