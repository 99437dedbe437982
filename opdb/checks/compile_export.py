"""`torch.export`, behind the interface of `torch.compile`. Standalone scripts get a copy of it."""

from collections.abc import Callable
from typing import Any

import torch

from opdb.tensors.arguments import with_tensors, without_tensors


def exported(function: Callable, *, strict: bool) -> Callable:
    """Return a function that exports `function` at its first call, and runs the exported program at every call.

    The tensors among the arguments are the program's inputs. All else is a constant of it, and so are the sizes.
    """
    programs: list[Callable] = []

    def run(*args: Any) -> Any:
        outline, tensors = without_tensors(args)

        class Model(torch.nn.Module):
            def forward(self, *inputs: torch.Tensor) -> Any:
                return function(*with_tensors(outline, inputs))

        if not programs:
            programs.append(torch.export.export(Model(), tuple(tensors), strict=strict).module())
        return programs[0](*tensors)

    return run
