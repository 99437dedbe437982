"""docs/first-bug.md works from top to bottom, and the output that it shows is real."""

import doctest
import re
import shlex
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "first-bug.md"


def run_command(njt, command, shown):
    """Run a command, check that it prints the lines shown in their order, and return its exit code."""
    prompt, program, *args = shlex.split(command)
    assert (prompt, program) == ("$", "pytest")
    run = njt.run(*args, subprocess=True, report=False)
    lines = [line for line in shown.splitlines() if line not in ("", "...")]
    assert lines
    run.result.stdout.re_match_lines([".*".join(map(re.escape, line.split("..."))) + "$" for line in lines])
    return run.ret


def apply_diff(path, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] == sign) for sign in "-+")
    source = path.read_text(encoding="utf-8")
    assert source.count(old) == 1
    path.write_text(source.replace(old, new), encoding="utf-8")


def test_the_kernel_fails_and_then_passes(njt, monkeypatch):
    monkeypatch.syspath_prepend(njt.path)
    names, exit_codes = {}, []
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    for language, text in blocks:
        first, _, rest = text.partition("\n")
        if language == "python":
            njt.write(first.removeprefix("# "), text)
        elif language == "diff":
            apply_diff(njt.path / first.removeprefix("# "), rest)
        elif language == "console":
            exit_codes.append(run_command(njt, first, rest))
        elif language == "pycon":
            session = doctest.DocTestParser().get_doctest(text, names, PAGE.name, None, 0)
            assert doctest.DocTestRunner(verbose=False).run(session, clear_globs=False).failed == 0
            names = session.globs
        else:
            assert text == "pip install .\n"  # test_new_user.py installs the package
    assert exit_codes == [1, 0]
