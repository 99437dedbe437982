"""Writes the assertion that ends a script. Each aspect of a finding, such as "dtype", has a rule for that."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from opdb.comparison.structure import kind_in_words
from opdb.model.findings import (
    ERROR_ASPECTS,
    FATAL_KINDS,
    GENERATOR,
    INPUT_STATE,
    STRAY_READ,
    UNREPEATED,
    Finding,
    Path,
    describe,
)
from opdb.runtime.errors import UsageError
from opdb.scripts.literals import literal

_LARGEST_HALF = 65504


@dataclass
class Assertion:
    """The source lines that go before and after the call, and that fail if the finding shows."""

    before: list[str] = field(default_factory=list)  # lines ahead of the call
    after: list[str] = field(default_factory=list)
    refused: bool = False  # the call is expected to raise


@dataclass
class Scene:
    """The source expressions by which a script refers to its result, arguments and operands."""

    roots: dict[str, Any]  # by the first word of a finding's path: its source, or nested lists of sources
    arguments: dict[int | str, str]
    operands: list[str]
    has_jagged: bool
    unbinds: bool  # whether to use `unbind`, which is shorter than reading the buffer but can itself be wrong
    is_split: bool = False  # the roots hold lists of components already

    def components(self, jagged: str) -> str:
        if self.is_split:
            return jagged
        return f"{jagged}.unbind()" if self.unbinds else f"components_of({jagged})"

    def dense(self, source: str) -> str:
        return f"dense_tensors_in({source})" if self.has_jagged else f"tensors_in({source})"

    def at(self, path: Path) -> str:
        """Return the source of the value that a finding's path leads to."""
        found = self.roots[str(path[0])]
        for step in path[1:]:
            if isinstance(found, list):
                found = found[step] if isinstance(step, int) else found
            elif step == "component":
                found = self.components(found)
            else:  # an index, or the "(name)" of something that `observe` found
                found = f"{found}[{step if isinstance(step, int) else step[1:-1]!r}]"
        return found if isinstance(found, str) else f"[{', '.join(map(str, found))}]"

    @property
    def all_operands(self) -> str:
        return f"[{', '.join(self.operands)}]"


Rule = Callable[[Scene, Any], Assertion]  # takes the finding
_RULES: dict[str, Rule] = {}


def _rule(*aspects: str) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(aspects, rule))
        return rule

    return add


def assertion_for(finding: Finding, scene: Scene) -> Assertion:
    """Return the assertion for a finding. Raise if its aspect has no rule, since the script could then never fail."""
    if not finding.aspect and finding.kind in (*FATAL_KINDS, "unexpected-error"):
        return _the_call_fails(scene, finding)
    if finding.aspect not in _RULES:
        raise UsageError(f"a script can't show a finding of the aspect {finding.aspect!r}: rerun its sample instead")
    return _RULES[finding.aspect](scene, finding)


@_rule(*ERROR_ASPECTS, UNREPEATED, "recompile", "ranks", STRAY_READ)
def _the_call_fails(scene: Scene, finding: Finding) -> Assertion:
    """Assert nothing, as the call itself raises or crashes. A stray read does so under `emulate --strict-reads`."""
    return Assertion()


@_rule(INPUT_STATE, GENERATOR)
def _the_wrapper_fails(scene: Scene, finding: Finding) -> Assertion:
    """Assert nothing more, as the script makes the call through its condition's wrapper, which has the assertion."""
    return Assertion()


def _asserting(source: str, condition: str, expected: str) -> Assertion:
    """Return an assertion that assigns `source` to `got`, and then tests `condition`."""
    message = literal(f"expected {expected}, got ")
    return Assertion(after=[f"got = {source}", f"assert {condition}, {message} + repr(got)"])


@_rule("values", "gradient")
def _value(scene: Scene, finding: Any) -> Assertion:
    expected, index = finding.expected, ", ".join(map(str, finding.index))
    element = f"{scene.at(finding.path)}[{index}]" if index else f"torch.as_tensor({scene.at(finding.path)})"
    size = abs(expected)
    if isinstance(expected, complex) and not math.isfinite(size):
        return _asserting(element, "not got.isfinite()", "a number that isn't finite")
    if size != size:
        return _asserting(f"{element}.item()", "got != got", "nan")
    if finding.allowed is not None and math.isfinite(size):
        room = f"{finding.allowed:.3g}"
        condition = f"abs(got - {literal(expected)}) <= {room}"
        if size > _LARGEST_HALF:  # the dtype may have to round it to infinity
            condition += f" or got == {element}.new_tensor({literal(expected)}).item()"
        return _asserting(f"{element}.item()", condition, f"{expected!r} within {room}")
    if finding.got == expected:  # a zero with the wrong sign
        return _asserting(f"{element}.item()", f'repr(got) == "{expected!r}"', repr(expected))
    return _asserting(f"{element}.item()", f"got == {literal(expected)}", repr(expected))


@_rule("dtype", "shape", "device", "strides")
def _attribute(scene: Scene, finding: Finding) -> Assertion:
    name, expected = finding.aspect.replace("strides", "stride()"), str(finding.expected)
    source = f'torch.device("{expected}")' if name == "device" else expected
    return _asserting(f"{scene.at(finding.path)}.{name}", f"got == {source}", expected)


@_rule("ragged-dim")
def _ragged_dim(scene: Scene, finding: Finding) -> Assertion:
    dim = finding.expected
    return _asserting(f"ragged_dim_of({scene.at(finding.path)})", f"got == {dim}", f"ragged dim {dim}")


@_rule("type")
def _type(scene: Scene, finding: Any) -> Assertion:
    kind, size = finding.expected
    conditions = {
        "jagged": f"isinstance(got, torch.Tensor) and got.is_nested and got.size(0) == {size}",
        "tensor": f"isinstance(got, torch.Tensor) and not got.is_nested and got.shape == {size}",
        "sequence": f"isinstance(got, list | tuple) and len(got) == {size}",
    }
    return _asserting(scene.at(finding.path), conditions.get(kind, f"repr(got) == {size!r}"), kind_in_words(kind, size))


def _jagged_in(scene: Scene, finding: Finding) -> str:
    source = scene.at(finding.path) if finding.path else scene.all_operands
    return f"for each in (tensor for tensor in tensors_in({source}) if tensor.is_nested):"


@_rule("cached-length", "input-cache")
def _cache(scene: Scene, finding: Finding) -> Assertion:
    extreme = finding.attribute
    if not extreme:  # an operand whose offsets are wrong, and not just its cache
        return _offsets(scene, finding)
    lines = [
        f"    cached, lengths = each._maybe_{extreme}_seqlen, lengths_of(each)",
        f'    assert cached in (None, {extreme}(lengths)), f"caches a {extreme} length of {{cached}} for {{lengths}}"',
    ]
    return Assertion(after=[_jagged_in(scene, finding), *lines])


@_rule("offsets")
def _offsets(scene: Scene, finding: Finding) -> Assertion:
    lines = [
        '    assert each.offsets().device == each.device, "its offsets are on another device"',
        "    rows = each.values().shape[ragged_dim_of(each) - 1]",
        "    for start, length in zip(each.offsets().tolist(), lengths_of(each)):",
        '        assert 0 <= start <= start + length <= rows, f"a component is rows {start} + {length} of {rows}"',
    ]
    return Assertion(after=[_jagged_in(scene, finding), *lines])


@_rule("aliasing")
def _aliasing(scene: Scene, finding: Any) -> Assertion:
    shares = f"shares_memory({scene.dense('result')}[{finding.index[0]}], {scene.all_operands})"
    problem = "shares memory with an operand" if finding.got else "is a copy"
    return Assertion(after=[f'assert {"not " * finding.got}{shares}, "the result {problem}"'])


@_rule("ragged-size")
def _ragged_size(scene: Scene, finding: Finding) -> Assertion:
    return Assertion(
        after=[
            f"sizes = [each.shape[ragged_dim_of(each)] for each in tensors_in({scene.all_operands}) if each.is_nested]",
            "for each in (tensor for tensor in tensors_in(result) if tensor.is_nested):",
            '    assert each.shape[ragged_dim_of(each)] in sizes, f"{each.shape} has none of the ragged sizes {sizes}"',
        ]
    )


@_rule("version-counter")
def _version(scene: Scene, finding: Any) -> Assertion:
    version = f"tensors_in({scene.at(('target',))})[{finding.index[0]}]._version"
    return Assertion([f"version = {version}"], [f'assert {version} > version, "the version counter is unchanged"'])


@_rule("requires-grad")
def _tracked(scene: Scene, finding: Finding) -> Assertion:
    tracked = f"any(each.requires_grad for each in tensors_in({scene.at(('result',))}))"
    return Assertion(after=[f'assert {tracked}, "the result requires no gradient"'])


@_rule("unused-rows", "gaps", "outside")
def _stray_write(scene: Scene, finding: Any) -> Assertion:
    tensors = f"tensors_in({scene.arguments[finding.argument]})"
    after = [
        f"for tensor, buffer in zip({tensors}, buffers):",
        "    stray = differing(whole_buffer(tensor), buffer)",
        f"    for own in {scene.dense('tensor') if scene.has_jagged else '[tensor]'}:",
        "        stray.as_strided(own.shape, own.stride(), own.storage_offset()).fill_(False)",
        '    assert not stray.any(), f"wrote outside the tensor, at {stray.nonzero().flatten()} of its buffer"',
    ]
    return Assertion([f"buffers = [whole_buffer(tensor).clone() for tensor in {tensors}]"], after)


@_rule("input", "early-write")
def _input(scene: Scene, finding: Any) -> Assertion:
    if finding.path:  # an optimizer's training loop counts the changes to `.grad` in its result
        return _value(scene, finding)
    tensors = scene.dense(scene.arguments[finding.argument])
    tensors += f"[{finding.index[0]} : {finding.index[0] + 1}]" if finding.index else ""
    after = [
        f"for now, then in zip({tensors}, before):",
        '    assert not differing(now, then).any(), f"an input changed from {then} to {now}"',
    ]
    return Assertion([f"before = [tensor.clone() for tensor in {tensors}]"], after, refused=bool(finding.index))


@_rule("output-gradient")
def _output_gradient(scene: Scene, finding: Finding) -> Assertion:
    after = [
        "for now, then in zip(dense_tensors_in(grad_outputs), before):",
        '    assert not differing(now, then).any(), f"an output gradient changed from {then} to {now}"',
    ]
    return Assertion(after=after)


@_rule("input-offsets")
def _structure(scene: Scene, finding: Finding) -> Assertion:
    state = f"[(t.offsets().tolist(), lengths_of(t)) for t in tensors_in({scene.all_operands}) if t.is_nested]"
    after = [f"after = {state}", 'assert after == before, f"offsets and lengths changed from {before} to {after}"']
    return Assertion([f"before = {state}"], after)


# For each property that the meta check compares: the source that reads it from a tensor `t`, given the `operands`.
_FACTS = {
    "length": "len(t)",
    "type": "(isinstance(t, torch.Tensor), getattr(t, 'is_nested', None))",
    "ragged dim": "ragged_dim_of(t)",
    "regular sizes": "[int(size) for dim, size in enumerate(t.shape) if dim != t._ragged_idx]",
    "the ragged size of": "[str(t.shape[t._ragged_idx]) in map(str, operand.shape) for operand in operands]",
    "dtype": "t.dtype",
    "device": "t.device.type",
    "shape": "[int(size) for size in t.shape]",
    "strides": "[int(stride) for size, stride in zip(t.shape, t.stride()) if size != 1]",
    "conjugate and negative bits": "(t.is_conj(), t.is_neg())",
    "the memory of": "[shares_memory(t, operand) for operand in operands]",
    "storage offset": "int(t.storage_offset())",
}


def meta_lines(finding: Finding, real: Scene, dataless: Scene) -> list[str]:
    """Return lines that assert that a meta or fake result has the same property as the real one."""
    if finding.attribute not in _FACTS:
        return []

    def fact(scene: Scene) -> str:
        operands = f"tensors_in({scene.all_operands})"
        source = operands if finding.path[0] == "operand" else scene.at(("result",))
        source += "".join(f"[{step}]" if isinstance(step, int) else f"._{step}" for step in finding.path[1:])
        return f"fact({source}, {operands})"

    message = f"{describe(finding.path)} has {finding.attribute} {{got}}; the real one: {{real}}"
    return [
        f"def fact(t, operands):\n    return {_FACTS[finding.attribute]}",
        f"got, real = {fact(dataless)}, {fact(real)}",
        f'assert got == real, f"{message}"',
    ]
