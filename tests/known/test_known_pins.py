"""A known issue excuses its own bug, and no other in the same place."""

import textwrap

import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401

import opdb
from opdb import known
from opdb.checks import CHECKS
from opdb.checks.trial import Trial
from opdb.comparison.structure import leaves, map_tensors
from opdb.engine import planning, registry, runner
from opdb.known.model import Rule
from opdb.model.families import LARGE
from opdb.model.findings import of_ended_process
from opdb.model.op import PerSample
from opdb.model.results import Case
from opdb.model.verdicts import has_compared_results
from opdb.runtime import torch_private
from opdb.runtime.devices import torch_release
from opdb.runtime.errors import UsageError
from pytest_njt.reporting.drafts import update_known

SHIPPED = known.load()
SILENT = [issue for issue in SHIPPED.issues if issue.effect == "silent" and issue.backend is None]


class Spoilt(PerSample):
    def __init__(self, op, variant, spoil):
        self.op, self.variant, self.spoil = op, variant, spoil

    def for_sample(self, sample):
        real, spoil = self.op.function(self.variant, sample.call.overload), self.spoil
        real = real.for_sample(sample) if isinstance(real, PerSample) else real
        return lambda *args, **kwargs: spoil(real, *args, **kwargs)


def planted(op, spoil):
    """`spoil` takes the real function, and then its arguments."""
    fields = {"functional": "call", "inplace": "inplace", "out": "out"}
    return op.having(**{fields[variant]: Spoilt(op, variant, spoil) for variant in op.variants})


def changed(tensor):
    return ~tensor if tensor.dtype is torch.bool else tensor.nan_to_num(0, 0, 0) * 3 + 1


def wrong_values(real, *args, **kwargs):
    result = real(*args, **kwargs)
    if result is not None and result is not args[0]:
        return map_tensors(changed, list(result) if isinstance(result, tuple) else result)
    for target in leaves(args[0]):
        target.copy_(changed(target))
    return result


def wrong_gradients(real, *args, **kwargs):
    result = real(*args, **kwargs)
    if result is args[0]:
        return result.mul_(1.5).sub_(result.detach() / 3)
    return map_tensors(lambda each: each + (each - each.detach()), result)


def writes_an_input(real, *args, **kwargs):
    result = real(*args, **kwargs)
    for tensor in leaves([each for each in (args[1:] or args) if isinstance(each, torch.Tensor | list)]):
        tensor.detach().add_(1)
    return result


def other_bug(selector):
    """One of the same aspect, unless the entry can't model its own."""
    is_of_gradient = any(aspect.startswith("gradient") for aspect in selector.aspects)
    if selector.behaves_like:
        return wrong_gradients if is_of_gradient else wrong_values
    return writes_an_input if "values" in selector.aspects else wrong_values


def region(issue):
    """Samples that it selects, whichever release and device it is about, with the rules that bear on them."""
    for selector in issue.selectors:
        if selector.kinds in (("missing-error",), ("unexpected-error",)):
            continue
        check = CHECKS[selector.checks[0]]
        for op in (op for op in opdb.list_ops() if selector.selects_op(op.name) and check.suits(op)):
            if op.missing():
                continue
            dtype = "float32" if "float32" in (selector.dtypes or ["float32"]) else selector.dtypes[0]
            rules = SHIPPED.rules(Case(op.name, check.name, "cpu", dtype), torch_release())
            rules += [Rule(issue, each, False) for each in issue.selectors if each.selects_op(op.name)]
            for level in ("default", "full"):
                samples = [s for s in planning.curated(op, check, dtype, level, 0) if LARGE not in s.traits]
                if samples := [s for s in samples if selector.selects_sample(check.name, s.name, s.tags)]:
                    yield from ((selector, op, check, each, rules) for each in samples[:40])
                    break


@pytest.mark.parametrize("issue", SILENT, ids=lambda issue: issue.id)
def test_another_bug_in_the_region_of_a_silent_entry_is_red(issue):
    tried, refused = [], []
    for selector, op, check, sample, rules in region(issue):
        verdict, judged = runner.ask_sample(op, check, sample, rules=rules)
        is_excused = any(rule is not None and rule.issue is issue for _, rule in judged)
        is_due = selector.strict and any(rule.issue is issue and rule.listed for rule in rules)
        if not all(rule for _, rule in judged) or (is_due and not is_excused):
            continue
        if not has_compared_results(verdict):
            refused += [(op, check, sample, rules)] * is_excused
            continue
        # Where the known bug makes a gradient NaN, twice that is NaN as well. So it may take a few samples.
        new = runner.run_sample(planted(op, other_bug(selector)), check, sample, rules=rules)
        tried.append((op, sample.name, new))
        if any(each.kind != "unexpected-error" for each in new):
            return
    assert not tried, "they stayed green"
    if not refused and (issue.id.startswith("cuda-") or torch_release() != (2, 13)):
        pytest.skip("this release gives no result in the region, on the CPU")
    # The samples' holes hold what makes this bug raise. An answer in its place is another bug.
    op, check, sample, rules = refused[0]
    wrong = changed(Trial(op, sample).reference_result().value)
    assert runner.run_sample(planted(op, lambda *args, **kwargs: wrong), check, sample, rules=rules)


def masks_bottom_right(real, query, key, value, **options):
    def attend(q, k, v):
        mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(k.shape[-2] - q.shape[-2])
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(0, 1)

    rows = list(map(attend, query.unbind(), key.unbind(), value.unbind()))
    return torch.nested.nested_tensor_from_jagged(torch.cat(rows), query.offsets()).transpose(1, 2)


def checks_as_float32(real, grads, found_inf, inv_scale):
    found_inf.fill_(any(not grad.float().isfinite().all() for grad in grads))
    real(grads, found_inf, inv_scale)


@pytest.mark.parametrize(
    ("case", "sample", "as_on_cuda"),
    [
        (("jagged.scaled_dot_product_attention", "forward", "float16"), "causal:keys=longer", masks_bottom_right),
        (("amp.unscale", "inplace", "float64"), "list:values=extreme", checks_as_float32),
        (
            ("foreach.copy", "inplace", "bool"),
            "List:values=zeros:source=complex64",
            lambda real, targets, sources: real(targets, [each.real for each in sources]),
        ),
        (
            ("foreach.max", "forward", "float32"),
            "list:sizes=1_1_1_1_1_1_1_1_1_1_1_1_1_1_1_1:values=inf",
            lambda real, tensors: [each.clamp_min(torch.finfo().min) for each in real(tensors)],
        ),
    ],
)
def test_the_model_of_a_cuda_bug_excuses_what_it_describes_and_nothing_else(case, sample, as_on_cuda):
    op, check, dtype = opdb.get(case[0]), CHECKS[case[1]], case[2]
    sample = planning.named(op, check, dtype, sample, 0)
    rules = SHIPPED.rules(Case(op.name, check.name, "cuda", dtype), torch_release())
    judged = runner.ask_sample(planted(op, as_on_cuda), check, sample, rules=rules).judged
    assert all(rule for _, rule in judged) and any(rule.issue.id.startswith("cuda-") for _, rule in judged)
    assert runner.run_sample(planted(planted(op, as_on_cuda), wrong_values), check, sample, rules=rules)


def test_an_illegal_access_is_no_way_to_refuse():
    def faults(real, *args):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    op = opdb.get("foreach.mul")
    findings = opdb.check(planted(op, faults), op.samples(check="errors")[0])
    assert [finding.kind for finding in findings] == ["unexpected-error"]


def never_unscales(real, tensors, found_inf, inverse_scale):
    real(tensors, found_inf, torch.ones_like(inverse_scale))


def writes_before_its_buffer(real, x, *args):
    result = real(x, *args)
    if x.is_nested and (values := torch_private.jagged_parts(x).values).storage_offset():
        values.as_strided((1,), (1,), values.storage_offset() - 1).fill_(5)
    return result


def has_no_gradient(real, *args, **kwargs):
    result = real(*args, **kwargs)
    return result.detach() + result * 0


def raises_in_backward(real, x):
    result = real(x)
    if result.requires_grad:
        result.register_hook(lambda gradient: gradient.no_such_method())
    return result


@pytest.mark.parametrize(
    ("name", "check", "dtype", "samples", "spoil", "aspect"),
    [
        ("amp.unscale", "inplace", "float32", "*", never_unscales, "values"),
        ("jagged.mul", "inplace", "float32", "*layout=holes*", writes_before_its_buffer, "outside"),
        ("jagged.softmax", "backward", "float32", "softmax", has_no_gradient, "gradient"),
        ("jagged.to_padded_tensor", "forward", "float32", "*", lambda f, x, pad, *a, **k: f(x, 0, *a, **k), "values"),
        ("jagged.neg", "backward", "complex64", "*", raises_in_backward, "backward"),
        # The result has a known bug here.
        ("jagged.sum", "backward", "float32", "*holes*", wrong_gradients, "gradient"),
    ],
)
def test_a_new_bug_is_red_in_the_samples_of_a_known_one(monkeypatch, name, check, dtype, samples, spoil, aspect):
    def result():
        return runner.run_case(Case(name, check, "cpu", dtype), opdb.Settings(samples=(samples,)), SHIPPED)

    before = result()
    assert (before.new_findings, before.stale, before.skipped) == ([], [], None)
    op = planted(opdb.get(name), spoil)
    monkeypatch.setattr(registry, "get", lambda *_: op)
    excused = {each.sample for each in before.findings}
    assert aspect in {each.aspect for each in result().new_findings if each.sample in excused or not excused}


@pytest.fixture
def outcome(tmp_path):
    """Of foreach.neg with a kernel, under an entry with the given lines."""

    def outcome(kernel, lines, check="forward"):
        registry._added.clear()
        opdb.implements("foreach.neg", backend="mine")(kernel)
        head = '[[issue]]\nid = "x"\ntitle = "x"\nbackend = "mine"\nops = "foreach.neg"\n'
        (tmp_path / "known.toml").write_text(head + textwrap.dedent(lines))
        [result] = run(check, known=tmp_path / "known.toml")
        return result.outcome

    return outcome


def raising(error):
    def neg(tensors):
        if len(tensors) > 3:
            raise error
        return [-t for t in tensors]

    return neg


def doubled(tensors):
    return [-2 * t for t in tensors]


def tripled(tensors):
    return [-3 * t for t in tensors]


def model_of_doubled(right, tensors):
    return [2 * each for each in right(tensors)]


def test_raises_pins_the_type_and_the_text(outcome):
    pin = r"raises = 'RuntimeError: at most \d+ tensors'"
    assert outcome(raising(RuntimeError("takes at most 3 tensors")), pin) == "xfailed"
    assert outcome(raising(NotImplementedError("at most 3 tensors")), pin) == "xfailed"
    assert outcome(raising(RuntimeError("out of resources")), pin) == "failed"
    assert outcome(raising(ValueError("at most 3 tensors")), pin) == "failed"
    assert outcome(doubled, pin) == "failed"


def test_aspects_leave_the_rest_of_the_sample_checked(outcome):
    def widened(factor):
        return lambda tensors: [(t * factor).to(torch.complex128) for t in tensors]

    assert outcome(widened(-1), 'aspects = "dtype"') == "xfailed"
    assert outcome(widened(-2), 'aspects = "dtype"') == "failed"
    assert outcome(widened(-2), 'kinds = "wrong-metadata"') == "xfailed"  # as released files mean it


def test_a_users_own_model(outcome):
    pin = f'behaves_like = "{__name__}:model_of_doubled"'
    assert outcome(doubled, pin) == outcome(doubled, pin, "backward") == "xfailed"
    assert outcome(tripled, pin) == outcome(tripled, pin, "backward") == "failed"
    assert outcome(doubled, f'behaves_like = "{__name__}:no_such_model"') == "failed"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('aspects = "valeus"', "values"),
        ('raises = "RuntimeError: (unclosed"', "unclosed"),
        ('behaves_like = "ignores-length"', "ignores-lengths"),
        ('effect = "quiet"', "silent"),
        ('upstream = "soon"', "soon"),
    ],
)
def test_a_mistaken_pin_is_named(outcome, line, cause):
    with pytest.raises(UsageError, match=cause):
        outcome(doubled, line)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (NotImplementedError("long lists"), "passed"),
        (ValueError("long lists"), "passed"),
        (AttributeError("'Tensor' object has no attribute 'x'"), "failed"),
        (KeyError("x"), "failed"),
        (AssertionError(), "failed"),
        (TypeError("f() got an unexpected keyword argument 'x'"), "failed"),
        (RuntimeError('false INTERNAL ASSERT FAILED at "x.cpp":1'), "failed"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "failed"),
    ],
)
def test_unsupported_excuses_only_a_deliberate_refusal(outcome, error, expected):
    assert outcome(raising(error), 'type = "unsupported"') == expected


@pytest.mark.parametrize("mistake", [lambda x: x.no_such_method(), lambda x: x.values().view(-1, 1009, 7, -1)])
def test_pytorchs_refusal_does_not_excuse_another_error_of_a_backend(mistake):
    opdb.implements("jagged.to_padded_tensor", backend="mine", tags="has-lengths")(lambda x, *args, **_: mistake(x))
    assert kinds(run()) == {"unexpected-error"}


def test_a_backend_may_pass_on_pytorchs_refusal():
    opdb.implements("jagged.to_padded_tensor", backend="mine", tags="has-lengths")(torch.nested.to_padded_tensor)
    assert kinds(run()) == set()


@pytest.mark.parametrize(
    ("drafted", "other"),
    [
        (raising(RuntimeError("takes 3 tensors, not (4, 5)")), raising(RuntimeError("out of resources"))),
        (lambda ts: [-t.to(torch.complex128) for t in ts], lambda ts: [-t[None] for t in ts]),
    ],
)
def test_a_draft_is_pinned(tmp_path, drafted, other):
    def results(kernel, **options):
        registry._added.clear()
        opdb.implements("foreach.neg", backend="mine")(kernel)
        return run(**options)

    update_known(tmp_path / "known.toml", results(drafted), "mine")
    assert not kinds(results(drafted, known=tmp_path / "known.toml"))
    assert kinds(results(other, known=tmp_path / "known.toml"))


def test_a_duplicate_keeps_its_id_and_its_findings_are_filed_under_the_first_entry(tmp_path):
    def ids(**options):
        [result] = run("backward", "jagged.add", backend=None, samples="*", level="default", **options)
        return {each.known for each in result.findings}

    duplicate, first = "per-batch-operand-gradient-when-transposed", "ragged-reduction-truncates-transposed"
    assert first in ids() and duplicate not in ids()
    (tmp_path / "known.toml").write_text(f'[[issue]]\nid = "{duplicate}"\ntitle = "replaced"\nops = "none"\n')
    assert None in ids(known=tmp_path / "known.toml")


@pytest.mark.parametrize(
    ("lines", "is_excused"),
    [
        ("raises = 'RuntimeError: device-side assert'", True),
        ("raises = 'AcceleratorError: device-side assert'", True),
        ("raises = 'RuntimeError: illegal memory access'", False),
        ("raises = 'RuntimeError: device-side assert'\ntype = 'unsupported'", False),
    ],
)
def test_a_lost_device_is_pinned_by_its_message(tmp_path, lines, is_excused):
    (tmp_path / "known.toml").write_text(f'[[issue]]\nid = "x"\ntitle = "x"\nops = "foreach.neg"\n{lines}')
    rules = known.load([tmp_path / "known.toml"]).rules(Case("foreach.neg", "forward", "cuda"), torch_release())
    lost = of_ended_process("unexpected-error", "AcceleratorError: CUDA error: device-side assert triggered")
    assert any(rule.covers(lost) for rule in rules) == is_excused
