"""From what a finding says to the assertion that says the same."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from opdb.results import Finding
from opdb.scripts.literals import literal

_PATH = r"(?P<path>(?:result|target|out|gradient)(?:(?: component)?\[\d+\])*)"
_LARGEST_HALF = 65504


@dataclass
class Assertion:
    before: list[str] = field(default_factory=list)  # lines ahead of the call
    after: list[str] = field(default_factory=list)
    refused: bool = False  # the call is expected to raise


@dataclass
class Scene:
    """The names that a script has for things."""

    roots: dict[str, Any]  # the first word of a path -> its source, or nested lists of sources
    arguments: dict[int | str, str]
    operands: list[str]
    has_jagged: bool
    unbinds: bool  # `unbind` is shorter than reading the buffer, but is itself an op that can be wrong
    is_split: bool = False  # the roots hold lists of components already

    def components(self, jagged: str) -> str:
        if self.is_split:
            return jagged
        return f"{jagged}.unbind()" if self.unbinds else f"components_of({jagged})"

    def dense(self, source: str) -> str:
        return f"dense_tensors_in({source})" if self.has_jagged else f"tensors_in({source})"

    def at(self, path: str) -> str:
        found = self.roots[re.split(r"[\[ ]", path)[0]]
        for is_component, index in re.findall(r"( component)?\[(\d+)\]", path):
            if isinstance(found, list):
                found = found[int(index)]
            else:
                found = f"{self.components(found)}[{index}]" if is_component else f"{found}[{index}]"
        return found if isinstance(found, str) else f"[{', '.join(map(str, found))}]"

    def argument(self, word: str) -> str:
        return self.arguments[int(word) if word.isdecimal() else word.strip("'")]

    @property
    def all_operands(self) -> str:
        return f"[{', '.join(self.operands)}]"


Rule = Callable[[Scene, Any], Assertion]
_RULES: list[tuple[str, Rule]] = []


def _rule(pattern: str) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        _RULES.append((pattern, rule))
        return rule

    return add


def assertion_for(finding: Finding, scene: Scene) -> Assertion:
    """For an error or a crash the call is enough."""
    if finding.kind not in ("unexpected-error", "crash", "timeout", "missing-error"):
        for pattern, rule in _RULES:
            if match := re.search(pattern, finding.message):
                return rule(scene, match)
    return Assertion()


def _holds(source: str, condition: str, expected: str) -> Assertion:
    message = literal(f"expected {expected}, got ")
    return Assertion(after=[f"got = {source}", f"assert {condition}, {message} + repr(got)"])


def _number(text: str) -> Any:
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.lstrip("-").isdecimal() else complex(text) if "j" in text else float(text)


@_rule(_PATH + r" at index \((?P<index>[^)]*)\): got (?P<got>\S+), expected (?P<expected>\S+) \((?P<room>[^)]*)\)")
def _value(scene: Scene, match: Any) -> Assertion:
    expected, room = _number(match["expected"]), match["room"].rpartition(" ")[2]
    index = match["index"].rstrip(",")
    element = f"{scene.at(match['path'])}[{index}]" if index else f"torch.as_tensor({scene.at(match['path'])})"
    size = abs(expected)
    if isinstance(expected, complex) and not math.isfinite(size):
        return _holds(element, "not got.isfinite()", "a number that isn't finite")
    if size != size:
        return _holds(f"{element}.item()", "got != got", "nan")
    if room != "exactly" and math.isfinite(size):
        condition = f"abs(got - {literal(expected)}) <= {room}"
        if size > _LARGEST_HALF:  # the dtype may have to round it to infinity
            condition += f" or got == {element}.new_tensor({literal(expected)}).item()"
        return _holds(f"{element}.item()", condition, f"{expected!r} within {room}")
    if _number(match["got"]) == expected:  # a zero with the wrong sign
        return _holds(f"{element}.item()", f'repr(got) == "{expected!r}"', repr(expected))
    return _holds(f"{element}.item()", f"got == {literal(expected)}", repr(expected))


@_rule(_PATH + r" has (?P<name>dtype|shape|device|strides) .*, expected (?P<expected>.*)")
def _attribute(scene: Scene, match: Any) -> Assertion:
    name, expected = match["name"].replace("strides", "stride()"), match["expected"]
    source = f'torch.device("{expected}")' if name == "device" else expected
    return _holds(f"{scene.at(match['path'])}.{name}", f"got == {source}", expected)


@_rule(_PATH + r" is ragged in dim \d+, expected (?P<dim>\d+)")
def _ragged_dim(scene: Scene, match: Any) -> Assertion:
    return _holds(f"ragged_dim_of({scene.at(match['path'])})", f"got == {match['dim']}", f"ragged dim {match['dim']}")


@_rule(_PATH + r" is .*, expected (?P<expected>.*)")
def _type(scene: Scene, match: Any) -> Assertion:
    expected = match["expected"]
    size = re.search(r"\(.*\)|\d+", expected)
    conditions = {
        "a jagged": "isinstance(got, torch.Tensor) and got.is_nested and got.size(0) == {}",
        "a tensor": "isinstance(got, torch.Tensor) and not got.is_nested and got.shape == {}",
        "a sequen": "isinstance(got, list | tuple) and len(got) == {}",
    }
    known = conditions.get(expected[:8])
    condition = known.format(size[0]) if known and size else f"repr(got) == {expected!r}"
    return _holds(scene.at(match["path"]), condition, expected)


def _jagged_in(scene: Scene, match: Any) -> str:
    source = scene.at(match["path"]) if match["path"] else scene.all_operands
    return f"for each in (tensor for tensor in tensors_in({source}) if tensor.is_nested):"


@_rule(rf"(?:{_PATH}|an operand) caches a (?P<extreme>min|max) length")
def _cache(scene: Scene, match: Any) -> Assertion:
    extreme = match["extreme"]
    lines = [
        f"    cached, lengths = each._maybe_{extreme}_seqlen, lengths_of(each)",
        f'    assert cached in (None, {extreme}(lengths)), f"caches a {extreme} length of {{cached}} for {{lengths}}"',
    ]
    return Assertion(after=[_jagged_in(scene, match), *lines])


@_rule(rf"(?:{_PATH}|an operand) has (?:offsets .* but only|values on)")
def _offsets(scene: Scene, match: Any) -> Assertion:
    lines = [
        '    assert each.offsets().device == each.device, "its offsets are on another device"',
        "    rows = each.values().shape[ragged_dim_of(each) - 1]",
        "    for start, length in zip(each.offsets().tolist(), lengths_of(each)):",
        '        assert 0 <= start <= start + length <= rows, f"a component is rows {start} + {length} of {rows}"',
    ]
    return Assertion(after=[_jagged_in(scene, match), *lines])


@_rule(r"tensor (?P<index>\d+) of the result (?P<problem>shares memory with an operand|is a copy)")
def _aliasing(scene: Scene, match: Any) -> Assertion:
    shares = f"shares_memory({scene.dense('result')}[{match['index']}], {scene.all_operands})"
    return Assertion(after=[f'assert {"not " * ("shares" in match[0])}{shares}, "the result {match["problem"]}"'])


@_rule("new ragged size")
def _ragged_size(scene: Scene, match: Any) -> Assertion:
    return Assertion(
        after=[
            f"sizes = [each.shape[ragged_dim_of(each)] for each in tensors_in({scene.all_operands}) if each.is_nested]",
            "for each in (tensor for tensor in tensors_in(result) if tensor.is_nested):",
            '    assert each.shape[ragged_dim_of(each)] in sizes, f"{each.shape} has none of the ragged sizes {sizes}"',
        ]
    )


@_rule(r"wrote tensor (?P<index>\d+) of the target without bumping")
def _version(scene: Scene, match: Any) -> Assertion:
    version = f"tensors_in({scene.at('target')})[{match['index']}]._version"
    return Assertion([f"version = {version}"], [f'assert {version} > version, "the version counter is unchanged"'])


@_rule("doesn't require a gradient")
def _tracked(scene: Scene, match: Any) -> Assertion:
    tracked = f"any(each.requires_grad for each in tensors_in({scene.at('result')}))"
    return Assertion(after=[f'assert {tracked}, "the result requires no gradient"'])


@_rule(r"belong to no tensor of argument (?P<argument>\d+|'\w+')")
def _stray(scene: Scene, match: Any) -> Assertion:
    tensors = f"tensors_in({scene.argument(match['argument'])})"
    after = [
        f"for tensor, buffer in zip({tensors}, buffers):",
        "    stray = differing(whole_buffer(tensor), buffer)",
        f"    for own in {scene.dense('tensor') if scene.has_jagged else '[tensor]'}:",
        "        stray.as_strided(own.shape, own.stride(), own.storage_offset()).fill_(False)",
        '    assert not stray.any(), f"wrote outside the tensor, at {stray.nonzero().flatten()} of its buffer"',
    ]
    return Assertion([f"buffers = [whole_buffer(tensor).clone() for tensor in {tensors}]"], after)


@_rule(r"(?:changed \d+ elements|after writing tensor (?P<index>\d+)) of argument (?P<argument>\d+|'?\w+'?)")
def _input(scene: Scene, match: Any) -> Assertion:
    tensors = scene.dense(scene.argument(match["argument"]))
    tensors += f"[{match['index']} : {int(match['index']) + 1}]" if match["index"] else ""
    after = [
        f"for now, then in zip({tensors}, before):",
        '    assert not differing(now, then).any(), f"an input changed from {then} to {now}"',
    ]
    return Assertion([f"before = [tensor.clone() for tensor in {tensors}]"], after, refused=bool(match["index"]))


@_rule("changed an operand's offsets")
def _structure(scene: Scene, match: Any) -> Assertion:
    state = f"[(t.offsets().tolist(), lengths_of(t)) for t in tensors_in({scene.all_operands}) if t.is_nested]"
    after = [f"after = {state}", 'assert after == before, f"offsets and lengths changed from {before} to {after}"']
    return Assertion([f"before = {state}"], after)


# What the meta check reads of a tensor `t`, among the operands `all`.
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
    match = re.search(rf"tensors, (?P<path>.*?) has (?P<fact>{'|'.join(_FACTS)}) ", finding.message)
    if match is None or finding.kind != "wrong-metadata":
        return []

    def fact(scene: Scene) -> str:
        operands = f"tensors_in({scene.all_operands})"
        source = re.sub(r"^(?:result|target)", lambda _: scene.at("result"), match["path"])
        source = re.sub(r"^the base of (operand \d+)", r"\1._base", source)
        source = re.sub(r"^operand (\d+)", rf"{operands}[\1]", source)
        return f"fact({re.sub(r' (values|offsets|lengths)', lambda part: '._' + part[1], source)}, {operands})"

    message = f"{match['path']} has {match['fact']} {{got}}; the real one: {{real}}"
    return [
        f"def fact(t, operands):\n    return {_FACTS[match['fact']]}",
        f"got, real = {fact(dataless)}, {fact(real)}",
        f'assert got == real, f"{message}"',
    ]
