"""The samples of `opdb.define_optimizer` catch wrong optimizers, and pass right ones however they store their state."""

import math
from functools import partial

import pytest
import torch
from kernels import own_registry  # noqa: F401
from planted_optimizers import AdamW, read_int8

import opdb

REFERENCE = partial(torch.optim.AdamW, foreach=False)
OPTIONS = {"weight_decay": [0.0, 0.1], "betas": [(0.9, 0.999), (0.5, 0.75)]}
INT8 = {"read_state": read_int8, "state_error": 0.5 / 127}


def define(tested=AdamW, reference=REFERENCE, **declared):
    return opdb.define_optimizer("mine.adamw", tested, reference, **{"options": OPTIONS} | declared)


def samples_with(op, *tags, dtype="float32"):
    """The default level's samples that have these tags, the cheapest first."""
    found = [each for each in op.samples(dtype) if each.tags >= set(tags)]
    assert found
    return sorted(found, key=lambda each: ("late-steps" in each.tags, each.call.elements))


def first_finding(op, *tags, dtype="float32"):
    return next((finding for each in samples_with(op, *tags, dtype=dtype) for finding in opdb.check(op, each)), None)


def short_samples(op, dtype="float32"):
    """Small samples that have every option between them."""
    found = op.samples(dtype, level="quick")
    return [each for each in found if each.call.elements < 30_000 and "late-steps" not in each.tags]


# Each fault of `planted_optimizers.AdamW`, and tags of the default level's samples that have to show it.
FAULTS = {
    "no-eps": ["gradients=zeros"],
    "eps-in-root": ["gradients=tiny"],
    "eps-before-correction": ["gradients=tiny"],
    "eps-as-floor": ["gradients=tiny"],
    "clips": ["gradients=huge"],
    "squares-in-float16": ["gradients=huge"],
    "skips-zero-gradient": ["gradients=zeros"],
    "first-decay": ["groups=differing"],
    "first-betas": ["groups=differing"],
    "decay-last": ["weight_decay=0.1"],
    "one-step-ahead": [],
    "update-in-float16": [],
    "no-decay-past-a-chunk": ["sizes=chunks", "weight_decay=0.1"],
    "no-decay-past-a-million": ["sizes=million", "groups=differing"],
    "loses-last-of-4096": ["sizes=block-edges"],
    "loses-last-of-two-chunks": ["sizes=chunk-edges"],
    "skips-scalars": ["zero-dim"],
    "loses-strided": ["layout=strided"],
    "flat-gradient": ["grad_layout=other"],
    "keeps-first-grad": ["loop=plain"],
    "aliases-grad": ["loop=grad-reused"],
    "ignores-added-group": ["loop=group-added"],
    "counts-skipped-step": ["loop=grad-scaler"],
    "never-unscales": ["loop=grad-scaler"],
    "caches-tensor-lr": ["lr_type=tensor", "event=lr-changed"],
    "scales-lr-in-place": ["lr_type=tensor"],
    "count-in-a-byte": ["steps=280"],
    "count-in-bfloat16": ["steps=280"],
    "count-in-float16": ["steps=2072"],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_optimizer_fails(fault):
    assert first_finding(define(partial(AdamW, fault=fault)), *FAULTS[fault]).kind == "wrong-value"


def test_an_optimizer_may_refuse_a_closure_and_a_tensor_as_its_learning_rate():
    class Refusing(AdamW):
        def step(self, closure=None):
            assert closure is None
            if not isinstance(self.param_groups[0]["lr"], float):
                raise TypeError("argument 'lr' must be float, not Tensor")
            super().step()

    op = define(Refusing)
    assert first_finding(op, "loop=closure") is first_finding(op, "lr_type=tensor") is None


def test_a_closure_needs_gradients_enabled():
    assert (
        first_finding(define(partial(AdamW, fault="closure-without-grad")), "loop=closure").kind == "unexpected-error"
    )


@pytest.mark.parametrize("fault", ["scratch", "drops-grad"])
def test_a_step_has_to_leave_the_gradients_alone_unless_it_is_declared_not_to(fault):
    finding = first_finding(define(partial(AdamW, fault=fault)))
    assert finding.kind == "input-changed" and ".grad of parameter 0" in finding.message
    assert first_finding(define(partial(AdamW, fault=fault), overwrites_grad=True), "sizes=small") is None


@pytest.mark.parametrize(("fault", "tag"), [("float32", "last_dtype=same"), ("dtype-of-first", "last_dtype=float64")])
def test_float64_is_held_to_its_own_precision_alone_and_in_a_mixed_list(fault, tag):
    op = define(partial(AdamW, fault=fault), dtypes=["float32", "float64"])
    assert first_finding(op, tag, dtype="float64" if fault == "float32" else "float32").kind == "wrong-value"


RIGHT = {
    "takes-grad-scaler": ({"fault": "takes-grad-scaler"}, {}),
    "tensor-lr": ({"lr": torch.tensor(1e-3, dtype=torch.float64)}, {}),
    "bfloat16": ({"moments": torch.bfloat16}, {}),
    "bfloat16-rounded-first": ({"moments": torch.bfloat16, "rounds_first": True}, {}),
    "float8": ({"moments": torch.float8_e4m3fn}, {}),
    "int8": ({"moments": "int8"}, INT8),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_optimizer_passes(name):
    how, declared = RIGHT[name]
    op = define(partial(AdamW, **how), **declared)
    late = samples_with(op, "steps=280")[:1] if name in ("bfloat16", "int8") else []
    samples = [*short_samples(op), *late]
    assert [finding for each in samples for finding in opdb.check(op, each)] == []
    assert float(how.get("lr", 1e-3)) == 1e-3  # the user's own tensor is never filled


def test_a_right_optimizer_passes_the_longest_run():
    assert first_finding(define(), "steps=2072") is None


@pytest.mark.parametrize("storage", ["bfloat16", "float8", "int8"])
@pytest.mark.parametrize("fault", ["no-decay", "first-betas", "one-step-ahead", "keeps-first-grad"])
def test_state_in_few_bits_hides_no_fault(storage, fault):
    how, declared = RIGHT[storage]
    tags = {"no-decay": ["weight_decay=0.1"], "first-betas": ["groups=differing"]}
    assert (
        first_finding(define(partial(AdamW, fault=fault, **how), **declared), *tags.get(fault, [])).kind
        == "wrong-value"
    )


def test_state_in_few_bits_hides_no_late_fault():
    op = define(partial(AdamW, fault="count-in-a-byte", moments=torch.bfloat16))
    assert first_finding(op, "steps=280").kind == "wrong-value"


def test_a_block_that_gets_its_neighbours_scale_fails_in_the_state():
    finding = first_finding(define(partial(AdamW, fault="scale-of-next-block", moments="int8"), **INT8), "sizes=block")
    assert finding.path[:2] == ("result", "(after_step)")


def test_state_that_is_truncated_and_not_rounded_fails():
    define(partial(AdamW, fault="truncates"), max_elements=3000, without="late-steps")
    [result] = opdb.run("mine.adamw", "forward", devices="cpu", level="quick")
    assert [each.aspect for each in result.new_findings] == ["truncation"]


def test_both_sides_may_keep_their_state_in_float8():
    tested, reference = (partial(AdamW, moments=torch.float8_e5m2, fault=each) for each in ("decay-last", None))
    assert first_finding(define(tested, reference), "sizes=small", "groups=1", "weight_decay=0.0") is None


def test_quantised_state_that_is_not_declared_gets_a_hint():
    assert "state_error" in first_finding(define(partial(AdamW, moments="int8"))).message


def test_state_in_few_bits_that_is_not_compared_still_makes_room():
    op = define(partial(AdamW, moments=torch.bfloat16), state=[])
    assert first_finding(op, "sizes=small") is None
    assert first_finding(define(partial(AdamW, moments=torch.bfloat16, fault="no-decay"), state=[]), "weight_decay=0.1")


def test_an_option_of_the_whole_optimizer_is_the_same_in_every_group():
    op = define(partial(AdamW, fault="first-decay"), global_options="weight_decay")
    assert first_finding(op, "groups=differing", "sizes=small") is None


def test_a_group_gets_an_option_as_the_constructor_spells_it():
    def renaming(params, decay):
        return AdamW(params, weight_decay=decay, fault=fault)

    def reference(params, decay):
        return REFERENCE(params, weight_decay=decay)

    for fault in (None, "first-decay"):
        op = define(renaming, reference, options={"decay": [0.0, 0.1]})
        assert (first_finding(op, "groups=differing", "sizes=small") is None) == (fault is None)


def shapes_of(op):
    return {shape for sample in op.samples(level="full") for shape in sample.call.args[0].shapes}


def test_the_parameters_have_the_declared_shapes():
    assert {len(shape) for shape in shapes_of(define(ndim=2, tiles=48))} == {2}
    sizes = set(map(math.prod, shapes_of(define(min_elements=4000, tiles=2048))))
    assert min(sizes) >= 4000 and sizes >= {6143, 6144, 6145, 4097}
    assert shapes_of(define(shapes=[(8, 8), (70,)])) == {(8, 8), (70,)}
    assert shapes_of(define(shapes=[(32, 64)], tiles=2048)) == {(32, 64), (63, 65), (3, 683), (17, 241)}
    assert first_finding(define(shapes=[(3, 5)]), "groups=2") is None


def test_tiles_find_a_fault_at_their_edge():
    tested = partial(AdamW, fault="loses-last-of-tile")
    assert first_finding(define(tested, tiles=96, ndim=2), "sizes=tile-edges", "weight_decay=0.1").kind == "wrong-value"


def test_the_op_records_its_declaration():
    tested = partial(AdamW, moments="int8")
    declared = define(tested, state="exp_avg", **INT8).arguments.optimizer
    assert (declared.tested, declared.reference, declared.state) == (tested, REFERENCE, ("exp_avg",))
    param = torch.nn.Parameter(torch.ones(3))
    optimizer = tested([param])
    assert declared.read_state(optimizer, param) == {}
    param.grad = torch.ones(3)
    optimizer.step()
    torch.testing.assert_close(declared.read_state(optimizer, param)["exp_avg"], torch.full((3,), 0.1))
    assert opdb.get("optim.adamw").arguments.optimizer is None


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"tiles": 3000, "max_elements": 4096}, "tiles"),
        ({"tiles": 64, "tags": "sizes=matrices"}, "tiles"),
        ({"shapes": [(2, 2)], "tiles": 3000, "max_elements": 4096}, "tiles"),
        ({"shapes": (64, 64)}, "a list of shapes"),
        ({"shapes": [(10**6, 10**6)]}, "too large"),
        ({"min_elements": 10**12}, "too large"),
        ({"shapes": [(2, 2)], "ndim": 2}, "doesn't go with"),
        ({"ndim": 0}, "ndim takes"),
        ({"state_error": 8}, "state_error takes"),
        ({"read_state": lambda state: state}, "the optimizer and a parameter"),
        ({"global_options": "beta"}, "betas"),
    ],
)
def test_a_wrong_declaration_gets_a_message_at_once(declared, message):
    with pytest.raises(opdb.UsageError, match=message):
        define(**declared)
