"""--njt-update-known."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from report_samples import finding, result

from opdb.known import Selector, load
from opdb.known.matching import explaining_rule
from opdb.model.raised import Raised
from opdb.runtime.errors import UsageError
from pytest_njt.reporting import drafts
from pytest_njt.reporting.drafts import update_known

STORED = Path(__file__).parents[1] / "data" / "known-format-1.toml"
NEW = [result("foreach.cos", finding(message='got "1" \\ \u2260 2\x00\nsecond line'))]


def own(path):
    return [issue for issue in load([path]).issues if issue.source == str(path)]


def plant(njt, *wrong_sizes):
    body = f"return [1 - t if t.numel() in {wrong_sizes} else -t for t in args[0]]"
    njt.plant("_foreach_neg", body, file="conftest.py")


def test_a_draft_makes_the_run_green_hides_no_other_bug_and_goes_stale(njt):
    selection = ["--njt-op=foreach.neg", "--njt-check=forward", "--njt-dtype=float32,int64"]
    plant(njt, 5)
    assert njt.run(*selection, "--njt-update-known=known.toml").ret == 1
    drafted = (njt.path / "known.toml").read_bytes()
    njt.run(*selection, "--njt-known=known.toml").assert_outcomes(xfailed=2)

    plant(njt, 5, 65537)
    assert njt.run(*selection, "--njt-known=known.toml").ret == 1

    plant(njt)
    run = njt.run(*selection, "--njt-update-known=known.toml")
    assert run.ret == 1
    assert f"{own(njt.path / 'known.toml')[0].id} is stale" in run.output
    assert (njt.path / "known.toml").read_bytes() == drafted


def test_a_draft_from_a_fuzz_case_excuses_the_samples_that_failed_and_no_others(njt):
    selection = ["--njt-op=foreach.neg", "--njt-dtype=float32", "--njt-check=fuzz", "--njt-fuzz=40"]
    plant(njt, 1, 3)
    drafting = njt.run(*selection, "--njt-update-known=known.toml")
    assert drafting.ret == 1
    named = {name for issue in own(njt.path / "known.toml") for each in issue.selectors for name in each.samples}
    assert named == {each["sample"] for each in drafting.findings if not each["known"]}
    njt.run(*selection, "--njt-known=known.toml").assert_outcomes(xfailed=1)

    # Which sizes are drawn depends on the release of Hypothesis, so the wider bug has them all.
    njt.plant("_foreach_neg", "return [1 - t for t in args[0]]", file="conftest.py")
    wider = njt.run(*selection, "--njt-known=known.toml")
    wider.assert_outcomes(failed=1)
    assert named.isdisjoint(each["sample"] for each in wider.findings if not each["known"])


def test_a_bias_beside_a_wrong_value_does_not_widen_the_draft(njt):
    case = "--njt-op=foreach.exp", "--njt-check=forward", "--njt-dtype=bfloat16", "--njt-level=quick"
    body = "return [(x.float().exp() * 1.01 + (x.numel() == 513)).to(x.dtype) for x in args[0]]"
    njt.plant("_foreach_exp", body, file="conftest.py")
    assert {each["aspect"] for each in njt.run(*case, "--njt-update-known=known.toml").findings} == {"bias", "values"}
    njt.run(*case, "--njt-known=known.toml").assert_outcomes(xfailed=1)

    njt.plant("_foreach_exp", "return [torch.zeros_like(x) for x in real(*args)]", file="conftest.py")
    njt.run(*case, "--njt-known=known.toml").assert_outcomes(failed=1)


def showing(sample, aspect, kind="wrong-value", error=None, **facts):
    return replace(finding(sample, kind), aspect=aspect, error=error and Raised(("RuntimeError",), error), **facts)


def raising(sample, error):
    return showing(sample, "call", "unexpected-error", error)


@pytest.mark.parametrize(
    ("seen", "unseen"),
    [
        (
            [showing("a", "gradient", argument=0), showing("b", "gradient", argument=1)],
            showing("a", "gradient", argument=1),
        ),
        (
            [showing("a", "dtype", "wrong-metadata"), showing("b", "", "wrong-metadata")],
            showing("a", "shape", "wrong-metadata"),
        ),
        ([raising("a", "one"), raising("b", "two")], raising("a", "two")),
        ([raising("a", "neg(): takes [3, 4] at most")], raising("a", "neg(): out of resources")),
        ([raising("a", "[\u2260] sizes")], raising("a", "out of resources")),
        ([showing("", "bias", tags=("family=x",))], showing("", "bias", tags=("family=y",))),
        ([showing("", "unrepeated", "crash")], showing("a", "", "crash")),
    ],
)
def test_a_draft_excuses_each_finding_only_where_and_as_it_was_seen(tmp_path, seen, unseen):
    drafted = result("mine.op", *seen)
    update_known(tmp_path / "known.toml", [drafted], None)
    rules = load(tmp_path / "known.toml").rules(drafted.case, (2, 13))
    assert all(explaining_rule(each, rules) for each in seen)
    assert explaining_rule(unseen, rules) is None


def test_runs_that_draft_into_one_file_at_once_lose_no_draft(tmp_path, monkeypatch):
    def slow_write(path, data, write=drafts.write_atomically):
        time.sleep(0.2)  # so the others would have read the file before it is replaced
        write(path, data)

    monkeypatch.setattr(drafts, "write_atomically", slow_write)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda op: update_known(tmp_path / "known.toml", [result(op, finding())], None), "abc"))
    assert sorted(issue.selectors[0].ops[0] for issue in own(tmp_path / "known.toml")) == ["a", "b", "c"]
    assert [path.name for path in tmp_path.iterdir()] == ["known.toml"]


def test_a_lock_that_is_never_released_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "_LOCK_SECONDS", 0.1)
    with drafts._lock(tmp_path / "known.toml"), pytest.raises(UsageError, match=r"delete .*\.known\.toml\.lock"):
        update_known(tmp_path / "known.toml", NEW, None)


def test_drafts_claim_only_what_was_seen(tmp_path):
    results = [
        result("a", finding("s1"), dtype="float32"),
        result("a", finding("s1"), dtype="float16"),
        result("a", finding("s1"), finding("old", known="bug"), dtype="int8", device="cuda:1"),
        result("a", finding("s2"), dtype="int8"),
        result("a", finding("s3"), dtype="float64", check="backward"),
        result("a", finding("s4", "timeout")),
    ]
    update_known(tmp_path / "new" / "known.toml", results, "mine")
    timeout, wrong = own(tmp_path / "new" / "known.toml")

    def selector(device, dtypes, sample, kind="wrong-value", strict=True):
        shared = {"ops": ("a",), "checks": ("forward",), "kinds": (kind,), "strict": strict}
        return Selector(devices=(device,), dtypes=tuple(dtypes.split()), samples=(sample,), **shared)

    assert wrong.backend == "mine"
    assert set(wrong.selectors) == {
        selector("cpu", "float16 float32", "s1"),
        selector("cuda", "int8", "s1"),
        selector("cpu", "int8", "s2"),
        selector("cpu", "float64", "s3", strict=False),
    }
    assert timeout.selectors == (selector("cpu", "float32", "s4", "timeout", strict=False),)


def test_a_draft_from_another_seed_is_not_held_to_the_default_one(tmp_path):
    update_known(tmp_path / "known.toml", NEW, None, seed=5)
    assert [selector.strict for selector in own(tmp_path / "known.toml")[0].selectors] == [False]


@pytest.mark.parametrize(
    ("encoding", "mark", "newline"),
    [
        ("utf-8-sig", "", "\n"),
        ("utf-16", "", "\r\n"),
        ("utf-16-be", "\ufeff", "\n"),
        ("utf-16-le", "", "\n"),
        ("utf-32-be", "\ufeff", "\n"),
        ("cp1252", "", "\r\n"),
    ],
)
def test_the_file_keeps_its_bytes_and_style_and_a_second_update_changes_nothing(tmp_path, encoding, mark, newline):
    path = tmp_path / "known.toml"
    before = (mark + STORED.read_text("utf-8")).rstrip().replace("\n", newline).encode(encoding)
    path.write_bytes(before)
    path.chmod(0o640)
    update_known(path, NEW, None)
    after = path.read_bytes()
    assert after.startswith(before)
    assert after.decode(encoding).count(newline) == after.decode(encoding).count("\n")
    assert [issue.selectors[0].ops for issue in own(path)[2:]] == [("foreach.cos",)]
    assert path.stat().st_mode & 0o777 == 0o640

    assert update_known(path, NEW, None) == [f"{path}: no new findings to draft"]
    assert path.read_bytes() == after


@pytest.mark.parametrize(
    "text", ['issue = [{id = "x", title = "t", op = "x"}]', '[issue]\nid = "x"\ntitle = "t"\nop = "x"']
)
def test_drafts_join_entries_that_are_not_an_array_of_tables(tmp_path, text):
    (tmp_path / "known.toml").write_text(text)
    update_known(tmp_path / "known.toml", NEW, None)
    assert [issue.selectors[0].ops for issue in own(tmp_path / "known.toml")] == [("x",), ("foreach.cos",)]


def test_a_broken_file_or_a_failed_write_loses_nothing(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    for text, message in (("[[issue", "not valid TOML"), ("# mine", "No space left")):
        (tmp_path / "known.toml").write_text(text)
        with pytest.raises(UsageError, match=message):
            update_known(tmp_path / "known.toml", NEW, None)
        assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"known.toml": text}
