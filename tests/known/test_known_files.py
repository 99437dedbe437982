"""Reading known-issues files, as people write and save them."""

import codecs
import contextlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opdb.known import DynamoMark, Selector, load, loader
from opdb.known.parse import make_issue, parse
from opdb.runtime.errors import UsageError

STORED = Path(__file__).parents[1] / "data" / "known-format-1.toml"
HEAD = '[[issue]]\nid = "mine"\ntitle = "t"\n'


def own(path):
    return [replace(issue, source="") for issue in load([path]).issues if issue.source == str(path)]


@pytest.fixture
def write(tmp_path):
    def write(content, name="known.toml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def test_a_stored_format_1_file_opens_whole():
    bug, unsupported = own(STORED)
    assert (bug.id, bug.type, bug.backend) == ("neg-drops-the-tail", "bug", "mine")
    assert bug.title == "neg leaves the last n % 4 elements \u2013 the tail \u2013 unwritten"
    assert bug.repro == "import torch\nassert torch.ones(5).neg()[-1] == -1\n"
    assert bug.measured == {"cpu": ((2, 11), (2, 13))}
    inherited = Selector(checks=("forward", "inplace"), kinds=("wrong-value",), versions=((2, 11), (2, 13)))
    assert bug.selectors == (
        replace(
            inherited,
            ops=("foreach.neg",),
            dtypes=("float32", "float16"),
            tags=("unaligned|launch-boundary",),
            without=("nonfinite",),
        ),
        replace(
            inherited,
            ops=("foreach.a*",),
            except_ops=("foreach.add",),
            devices=("cuda",),
            samples=("tail-*",),
            strict=False,
        ),
    )
    assert unsupported.type == "unsupported"
    assert unsupported.selectors == (Selector(ops=("jagged.softmax",), dtypes=("complex64", "complex128")),)
    assert load(STORED).dynamo == (
        DynamoMark(("tests/test_model.py::test_decoder*",), "xfail", "a data-dependent shape"),
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_endings_make_no_difference(write, encoding, newline):
    assert own(write(STORED.read_text("utf-8").replace("\n", newline).encode(encoding))) == own(STORED)


@pytest.mark.parametrize("comments", ["# coding: cp1252\n", "# x\r\n" * 3000], ids=["named", "punctuation"])
def test_utf_8_is_not_taken_for_windows_1252(write, comments):
    (issue,) = own(write(f'{comments}[[issue]]\nid = "mine"\nop = "a"\ntitle = "caf\xe9"\n'))
    assert issue.title == "caf\xe9"


def test_merge_and_diff_run_without_charset_normalizer():
    report = str(STORED.with_name("report-format-1.json"))
    shards = [str(STORED.with_name("released") / f"shard-{number}.json") for number in (1, 2)]
    program = (
        "import sys; sys.modules['charset_normalizer'] = None; from pytest_njt.cli import main; "
        f"sys.exit(main(['merge', *{shards}]) or main(['diff', {report!r}, {report!r}]))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=STORED.parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('dtypes = ["torch.float32", "FP16", "Long"]', {"dtypes": ("float32", "float16", "int64")}),
        ('dtype = "bf16, double"', {"dtypes": ("bfloat16", "float64")}),
        ('dtypes = "Integers"', {"dtypes": ("uint8", "int8", "int16", "int32", "int64")}),
        ('dtypes = ["floats", "half"]', {"dtypes": ("float16", "bfloat16", "float32", "float64")}),
        ('Device = "CUDA:0"', {"devices": ("cuda",)}),
        ('kind = "Wrong_Value"', {"kinds": ("wrong-value",)}),
        ('check = "Forward"', {"checks": ("forward",)}),
        ('except-ops = "foreach.add"', {"except_ops": ("foreach.add",)}),
        ('tags = "holes | transposed"', {"tags": ("holes|transposed",)}),
        ('without = "holes|transposed"', {"without": ("holes", "transposed")}),
        ('versions = ["2.13.0+cpu", "2.10", "2.16.0a0+git1"]', {"versions": ((2, 10), (2, 13), (2, 16))}),
        ('version = "2.11, 2.13.*"', {"versions": ((2, 11), (2, 13))}),
        ('versions = ">2.11,<2.14"', {"versions": ((2, 12), (2, 13))}),
        ('versions = ">=2.13.1,<=2.14"', {"versions": ((2, 13), (2, 14))}),
        ('strict = "False"', {"strict": False}),
    ],
)
def test_spellings(write, line, expected):
    (issue,) = own(write(f'{HEAD}op = "foreach.*"\n{line}\n'))
    assert issue.selectors == (Selector(ops=("foreach.*",), **expected),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEAD + 'dtpyes = "float32"', "issue 'mine': unknown key 'dtpyes'; did you mean 'dtypes'"),
        (HEAD + '[[issue.where]]\ntitle = "x"', "issue 'mine': where: unknown key 'title'"),
        ("[[isue]]", "unknown key 'isue'; did you mean 'issue'"),
        (HEAD + 'dtypes = "flaot32"', "unknown dtype 'flaot32'; did you mean 'float32'"),
        (HEAD + 'checks = "foward"', "unknown check 'foward'; did you mean 'forward'"),
        (HEAD + 'kinds = "wrong-values"', "did you mean 'wrong-value'"),
        (HEAD + 'type = "unsuported"', "did you mean 'unsupported'"),
        (HEAD + "versions = [2.10]", "write the version 2.1 in quotes"),
        (HEAD + 'versions = "latest"', "'latest' is not a torch version"),
        (HEAD + 'versions = "<1.0"', "no torch release"),
        (HEAD + 'ops = ""', "ops: expected text"),
        (HEAD + "ops = [1]", "ops: expected text"),
        (HEAD + 'op = "a"\nops = "b"', "'ops' is given twice"),
        (HEAD, "selects every sample of every op"),
        (f'{HEAD}op = "a"\n{HEAD}op = "b"', "has the same id"),
        ('[[issue]]\ntitle = "t"', "issue 1: 'id' is missing"),
        ('[[issue]]\nid = "mine"\nop = "a"', "issue 'mine': 'title' is missing"),
        ('issue = "text"', "expected tables"),
        ('[[dynamo]]\ntests = "a"\naction = "ignore"\nreason = "r"', "dynamo entry 1: action: unknown action"),
        ("format = 2\n[[novelty]]", "format 2.*upgrade pytest-njt"),
        ("format = 1\n[[issue]\n", "not valid TOML.*line 2"),
        pytest.param("x = " + "[" * 100_000, "nested more than 32 deep", id="deep"),
        pytest.param(HEAD + "ops = " + "[" * 31 + "]" * 31, "nested more than 32 deep", id="just-too-deep"),
        pytest.param(HEAD + "ops = " + "[" * 30 + "]" * 30, "ops: expected text", id="just-deep-enough"),
        pytest.param(HEAD + "a." * 30_000 + "a = 1", "line 4 joins more than 32 names", id="key-of-dots"),
        pytest.param("[" + "\"a\" . 'b'." * 6_000 + "a]", "line 1 joins more than 32 names", id="header-of-dots"),
        pytest.param("." * 60_000 + " = 1", "not valid TOML", id="only-dots"),
        pytest.param("a" * 60_000 + " = 1", "unknown key 'a{80}';", id="long-key"),
        (HEAD + "raises = 'Error: a{99999999999999999999}'", "not a regular expression"),
        pytest.param(codecs.BOM_UTF16_LE + b"a", "not valid TOML", id="cut-utf-16"),
        pytest.param(b"a\x81b", "save it as UTF-8", id="no-text"),
    ],
)
def test_bad_input_is_refused_with_the_file_and_the_cause(write, content, message):
    with pytest.raises(UsageError, match=f"known.toml: .*{message}"):
        load([write(content)])


@pytest.mark.parametrize(
    "key", ["samples", "ops", "checks", "devices", "dtypes", "tags", "kinds", "versions", "raises", "aspects", "where"]
)
def test_an_empty_list_selects_nothing_and_is_warned_of(write, key):
    narrowed = 'checks = "forward"' if key == "ops" else 'ops = "a"'
    with pytest.warns(UserWarning, match=rf"known.toml: issue 'mine': {key} = \[\] selects nothing"):
        (issue,) = own(write(f"{HEAD}{narrowed}\n{key} = []"))
    assert issue.selectors == ()


def test_an_empty_list_leaves_the_other_blocks_in_force(write):
    with pytest.warns(UserWarning, match="samples"):
        (issue,) = own(write(f'{HEAD}ops = "a"\nwhere = [{{samples = []}}, {{samples = "b"}}]'))
    assert issue.selectors == (Selector(ops=("a",), samples=("b",)),)


@pytest.mark.filterwarnings("error")
def test_an_empty_exclusion_excludes_nothing(write):
    (issue,) = own(write(f'{HEAD}ops = "a"\nexcept_ops = []\nwithout = []\nupstream = []'))
    assert issue.selectors == (Selector(ops=("a",)),)


def test_files_that_cannot_be_read(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.toml: no such"):
        load([tmp_path / "absent.toml"])
    with pytest.raises(UsageError, match="can't read"):
        load([tmp_path])
    with (tmp_path / "huge.toml").open("wb") as file:
        file.truncate(10_000_001)
    with pytest.raises(UsageError, match="over 10 MB"):
        load([tmp_path / "huge.toml"])


def test_shipped_files_join_and_a_users_entry_replaces_a_shipped_one(write, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.setattr(loader, "SHIPPED", tmp_path / "data")
    write('[measured]\ncpu = "2.13"', "data/measured.toml")
    write('[[issue]]\nid = "shared"\n[[issue.where]]\nops = "a"', "data/a.toml")
    write(f'[[issue]]\nid = "shared"\ntitle = "t"\nversions = "2.13"\nops = "b"\n{HEAD}ops = "c"', "data/b.toml")
    path = write(f'{HEAD}ops = "d"')

    mine, shared = load([path, path]).issues
    assert (mine.selectors, mine.measured) == ((Selector(ops=("d",)),), {})
    assert shared.selectors == tuple(Selector(ops=(op,), versions=((2, 13),)) for op in "ba")
    assert shared.measured == {"cpu": ((2, 13),)}


def test_two_shipped_files_may_not_define_one_id(write, tmp_path):
    write(f'{HEAD}ops = "a"', "a.toml")
    write(f'{HEAD}ops = "b"', "b.toml")
    with pytest.raises(UsageError, match=r"b\.toml: issue 'mine': .*a\.toml defines it"):
        loader.load_folder(tmp_path)


KEYS = "id title type backend repro where ops checks devices dtypes tags kinds versions strict".split()  # noqa: SIM905
VALUES = ['""', '","', '"<"', '"2"', "1", "2.1", "true", "[]", '[[""]]', "{}", "[{op = 1}]", "2020-01-01", '"x"']


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["", "[[issue]]", "[measured]", "[[dynamo]]", HEAD]),
    st.dictionaries(st.sampled_from([*KEYS, "format", "issue", "tests"]), st.sampled_from(VALUES), max_size=2),
)
def test_a_value_of_any_type_gives_entries_or_a_usage_error(header, fields):
    text = "\n".join([header, *(f"{key} = {value}" for key, value in fields.items())])
    with contextlib.suppress(UsageError):
        for entry in parse(text, Path("known.toml")).entries:
            assert make_issue(entry, {}).selectors or entry.empty_lists
