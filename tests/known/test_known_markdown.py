"""The page of bugs that is made from known issues."""

from pathlib import Path

import pytest

from opdb.known import load
from opdb.known.markdown import render_markdown
from opdb.known.model import KnownIssue, Selector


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
    assert r"| [a](#a) | a\|b \* &lt;c> in `x*y` | 2.13 and later |" in page(tmp_path / "open.toml")
    assert "- Torch: 2.13, 2.16\n" in page(tmp_path / "measured.toml")


@pytest.mark.parametrize("type", ["bug", "unsupported"])
@pytest.mark.parametrize("text", ["<b>", "`<b>", "``<b>`", "`<b>``", "\\<b>", "`a\\|<b>`", "x\n\n<b>"])
def test_no_field_passes_html_through(text, type):
    selector = Selector(ops=(f"`{text}",), devices=(text,))
    main = KnownIssue(f"`{text}", type, text, (selector,), backend=text, measured={text: ((2, 13),)})
    duplicate = KnownIssue(f"{main.id}2", type, text, (selector,), backend=text, duplicate_of=main.id)
    body = render_markdown([main, duplicate]).partition("model-labelled.")[2]
    assert "&lt;b>" in body and "<" not in body


def test_code_cannot_end_its_block_and_every_character_is_text():
    issue = KnownIssue("a", "bug", "# b\0\udc80 &lt;", (Selector(),), repro="x\n```\n<b>\0\n", workaround="~~~")
    text = render_markdown([issue])
    assert "\n````python\nx\n```\n<b>\\x00\n````\n" in text and "\n```python\n~~~\n```\n" in text
    assert r"\# b\\x00\\udc80 &amp;lt;" in text.splitlines()
