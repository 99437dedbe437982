"""The database against the installed torch's own registries."""

import contextlib
from collections import defaultdict
from operator import attrgetter

import pytest
import torch
from torch.nested._internal import ops as jagged_ops
from torch.utils._python_dispatch import TorchDispatchMode

import opdb
from opdb import known
from opdb.checks import CHECKS
from opdb.checks.trial import Trial
from opdb.engine import planning
from opdb.model.families import LARGE
from opdb.model.results import Case
from opdb.model.verdicts import Compared
from opdb.runtime import devices
from opdb.runtime.devices import torch_release

# Jagged kernels that no sample reaches, and why.
NOT_SAMPLED = {
    "they read metadata, on nearly every call": """
        prim.layout dim size numel sym_size sym_numel sym_stride sym_storage_offset sym_is_contiguous is_contiguous
        is_non_overlapping_and_dense is_same_size _nested_get_jagged_dummy _nested_get_lengths _nested_get_max_seqlen
        _nested_get_min_seqlen _nested_get_offsets _nested_get_ragged_idx
    """,
    "they concern an accelerator's streams and pinned memory, not values": "record_stream _pin_memory is_pinned",
    "only autograd's own assertions call them": "_is_all_true _is_any_true",
    "torch's functions wrap the scalar, and call the Tensor overload": """
        div.Scalar_mode div_.Scalar div_.Scalar_mode mul_.Scalar sub_.Scalar
    """,
    "only complex input gets there, and this test runs each op in one real dtype": "_conj_physical.default",
}
EXCUSED = {name for names in NOT_SAMPLED.values() for name in names.split()}
TOO_SLOW = ("optim.", "train.compiled_hyperparameters")  # and they reach no overload that other ops don't


def takes_the_fallback(overload):
    """It has room for two tensors and refuses `out=`, and autograd decomposes a composite op before it gets there."""
    arguments = overload._schema.arguments
    return (
        torch.Tag.pointwise in overload.tags
        and sum(isinstance(each.type, torch.TensorType) for each in arguments) <= 2
        and not any(each.is_out for each in arguments)
        and not overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    )


class ForeachCalls(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func)
        return func(*args, **(kwargs or {}))


def crashes(op, check, sample, issues):
    rules = issues.rules(Case(op.name, check.name, "cpu", sample.dtype), torch_release())
    selectors = [rule.selector for rule in rules if "crash" in rule.selector.kinds]
    return any(selector.selects_sample(check.name, sample.name, sample.tags) for selector in selectors)


def few_samples(op, check):
    """Of the quick level, which the default holds: one for each pick that isn't about how the data lies."""
    seen = set()
    data_axes = {"sizes", "lengths", "shape", "layout", "align", "mix", "values", "cache", "make", "cotangent"}
    dtype = op.coverage.lead_dtype if op.dtypes is None or op.coverage.lead_dtype in op.dtypes else op.dtypes[0]
    for sample in planning.curated(op, check, dtype, "quick", 0) if check.suits(op) and dtype in check.dtypes else ():
        picks = {(sample.family, *pick) for pick in sample.picks.items() if pick[0] not in data_axes}
        if op.pointwise:  # few of their arguments change which overload is called
            picks = {(sample.family, *map(sample.picks.get, ("variant", "args", "bounds")))}
        picks.add(sample.family)
        if LARGE not in sample.traits and not picks <= seen:
            seen |= picks
            yield sample


@pytest.fixture(scope="module")
def reached():
    """The ATen overloads that the samples call, and for each family whether any sample had a result to compare."""
    overloads, compared, issues = set(), defaultdict(bool), known.load()
    lookup = jagged_ops.lookup_jagged

    def recording_lookup(func, *args, **kwargs):
        overloads.add(func)
        return lookup(func, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, devices.comparable("cpu"):
        patch.setattr(jagged_ops, "lookup_jagged", recording_lookup)
        for op in (op for op in opdb.list_ops() if op.missing() is None and not op.name.startswith(TOO_SLOW)):
            for check in (CHECKS[name] for name in ("forward", "inplace", "backward")):
                for sample in few_samples(op, check):
                    if crashes(op, check, sample, issues) or (op.routed and check.name == "backward"):
                        continue
                    with ForeachCalls(overloads) if op.name.startswith("foreach.") else contextlib.nullcontext():
                        verdict = check.run(Trial(op, sample))
                    compared[op.name, sample.family] |= isinstance(verdict, Compared)
    return overloads, compared


def test_every_foreach_overload_is_called(reached):
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::_foreach_")}
    assert len(names) > 200
    assert names - {overload.name() for overload in reached[0]} == set()


def test_every_jagged_entry_is_called_or_has_a_reason(reached):
    def short(overload):
        return str(overload.overloadpacket).removeprefix("aten.")

    unreached = {
        str(each) for each in jagged_ops.JAGGED_OPS_TABLE if each not in reached[0] and short(each) not in EXCUSED
    }
    assert unreached == set()


def test_every_overload_of_the_pointwise_fallback_is_called_or_has_a_reason(reached):
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    overloads = [attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten) for name in names]
    eligible = [each for each in overloads if takes_the_fallback(each)]
    assert len(eligible) > 200
    assert {str(each).removeprefix("aten.") for each in eligible if each not in reached[0]} - EXCUSED == set()


def test_no_family_passes_only_because_its_reference_refuses_it(reached):
    assert [family for family, compared in reached[1].items() if not compared] == []
