"""The page of bugs that is made from known issues."""

from pathlib import Path

from opdb.known import load
from opdb.known.markdown import render_markdown


def page(path):
    return render_markdown(issue for issue in load([path]).issues if issue.source == str(path))


def test_a_bug_gets_a_section_and_a_refusal_a_row():
    lines = page(Path(__file__).parents[1] / "data" / "known-format-1.toml").splitlines()
    assert lines[lines.index("### neg-drops-the-tail") + 4 :][:3] == [
        "- Ops: `foreach.a*`, `foreach.neg`, except `foreach.add`",
        "- Torch: 2.11, 2.13",
        "- Devices: any",
    ]
    assert "assert torch.ones(5).neg()[-1] == -1" in lines
    assert lines[-1] == "| `no-complex-softmax` | softmax takes no complex input | `jagged.softmax` | 2.11, 2.13 |"


def test_specifiers_are_shown_as_far_as_measured_and_titles_stay_text(tmp_path):
    entry = '[[issue]]\nid = "a"\ntitle = "a|b * <c> in `x*y`"\nops = "x"\nversions = ">=2.13"\n'
    (tmp_path / "open.toml").write_text(entry)
    (tmp_path / "measured.toml").write_text(entry + '[measured]\ncpu = ["2.11", "2.13", "2.16"]')
    assert r"| [a](#a) | a\|b \* \<c> in `x*y` | 2.13 and later |" in page(tmp_path / "open.toml")
    assert "- Torch: 2.13, 2.16\n" in page(tmp_path / "measured.toml")
