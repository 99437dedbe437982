"""What was written against the first release, or stored by it, still works."""

import json
import re
import shutil
from pathlib import Path

import pytest
from kernels import kinds, own_registry, run  # noqa: F401

import opdb
from opdb.engine.selection import samples_of
from pytest_njt import cli

RELEASED = Path(__file__).parents[1] / "data" / "released"
STORED_RUN = ("--njt-backend=mine", "--njt-level=quick", "--njt-check=forward", "--njt-device=cpu")


def examples(page):
    section = (RELEASED / "manual.md").read_text().split(f"## {page}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


@pytest.mark.parametrize(
    ("page", "index", "backend"),
    [("README", 0, "mine"), ("own-kernels", 0, "mine"), ("adding-an-op", 0, None), ("adding-an-op", 1, None)],
)
def test_the_manuals_registrations(page, index, backend):
    exec(examples(page)[index], {"__name__": "manual"})
    results = run(["forward", "backward"], "*" if backend else "mylib.*", backend=backend)
    assert kinds(results) == set() and any(result.compared for result in results)


def test_the_manuals_library_calls(capsys):
    exec(examples("library")[0], {})
    assert "njt::foreach.norm::forward[cpu-float32] xfailed []" in capsys.readouterr().out


def test_the_manuals_own_tests(njt):
    header = "import opdb, pytest, torch\nmy_neg = torch._foreach_neg\n"
    njt.write("test_mine.py", header + examples("library")[1] + examples("dynamo")[0])
    done = njt.run("-k", "not test_holes or softmax", report=False)
    assert done.ret == 0 and done.result.parseoutcomes()["passed"] > 20, done.output


def test_sample_names_and_tags():
    for case_id, name, tags in json.loads((RELEASED / "samples.json").read_text()):
        case = opdb.Case(*re.fullmatch(r"njt::(.+)::(\w+)\[(cpu)-(\w+)\]", case_id).groups())
        [sample] = samples_of(case, opdb.Settings(samples=(name,)))
        assert sample.name == name and sample.tags >= set(tags.split()), case_id


def test_its_known_issues_and_reports(njt):
    shutil.copytree(RELEASED, njt.path, dirs_exist_ok=True)
    njt.conftest((RELEASED / "kernel.py").read_text())
    assert cli.main(["merge", "shard-1.json", "shard-2.json", "-o", "old.json", "--html", "old.html"]) == 0
    old = json.loads((njt.path / "old.json").read_text())["cases"]
    assert njt.run(*STORED_RUN).ret == 1
    now = njt.run(*STORED_RUN, "--njt-known=known.toml", "--njt-durations=old.json", "--njt-shard=1/1")
    assert {case["id"]: case["outcome"] for case in old} == {name: case["outcome"] for name, case in now.cases.items()}
    assert now.ret == 0 and cli.main(["diff", "old.json", "njt-report.json"]) == 0
