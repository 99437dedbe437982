"""The manual's commands and files work as printed. test_library.py runs its examples of backends and ops."""

import re
import shlex
from pathlib import Path

import pytest

from opdb import known
from pytest_njt import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# CI runs the whole selections. Here each command is cut down to its first case, if that is small.
OPS = "foreach.neg or jagged.sum or mylib.scan or varlen.attention"
ONE_CASE = ["--njt-level=quick", "-m", "forward and float32", "-k", OPS]
ON_THE_EMULATOR = ("pytest-njt", "emulate", "--njt-device", "cuda")


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages]


def commands(page):
    lines = "".join(blocks(page, "sh", "console")).replace("\\\n", " ").splitlines()
    parsed = [shlex.split(part, comments=True) for line in lines for part in line.split("&&")]
    # `emulate` needs a CUDA build. The commands that it is given are run here on the CPU, and under it in CI.
    parsed = [
        [word for word in words if word not in ON_THE_EMULATOR] if "emulate" in words else words for words in parsed
    ]
    return [words for words in parsed if words[:1] in (["pytest"], ["pytest-njt"])]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands(njt, page):
    registers = [text for text in blocks(page, "python") if "opdb.implements" in text or "opdb.define" in text]
    njt.conftest("".join(registers[:1]))
    marked_tests = "".join(text for text in blocks(page, "python") if "mark.dynamo" in text)
    njt.write("tests/test_mine.py", marked_tests or "import torch\ndef test(): torch._foreach_neg([torch.ones(2)])")
    njt.write("train.py", "import torch; torch._foreach_neg([torch.ones(2)])")
    for program, *args in commands(page):
        if program == "pytest-njt":
            assert cli.main(args) == 0, args
            continue
        args = [arg for arg in args if arg not in ("-n", "auto")]
        runs_ops = any(
            arg.startswith(("--njt-", "njt::")) and arg not in ("--njt-dynamo", "--njt-watch") for arg in args
        )
        is_narrow = any(arg.startswith(("--njt-sample", "njt::", "cuda-host")) for arg in args)
        more = ["--collect-only", "-q"] if is_narrow else ONE_CASE if runs_ops else []
        assert njt.run(*args, *more, subprocess=bool(registers), report=False).ret == 0, args


def test_the_library_example(capsys):
    exec(blocks(ROOT / "docs" / "library.md", "python")[0], {})
    assert "njt::foreach.norm::forward[cpu-float32] xfailed []" in capsys.readouterr().out


def test_the_known_issue_files_load(tmp_path):
    texts = [text for page in PAGES for text in blocks(page, "toml") if text.startswith("format")]
    assert texts
    for text in texts:
        (tmp_path / "known.toml").write_text(text)
        assert known.load([tmp_path / "known.toml"]) != known.load()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text(encoding="utf-8")] == []
