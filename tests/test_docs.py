"""The manual's commands run or at least parse, their outputs are real, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from bisect_trt.cli import _parser

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.name: path for path in (*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md")))}
# Rounding differs a little from one processor to the next.
ERROR = re.compile(r"\d\.\de([-+]\d\d)")


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def commands(page):
    """Each call's words, and the output that is shown below it."""
    for text in blocks(page, "console"):
        line, _, shown = text.removeprefix("$ ").partition("\n")
        yield shlex.split(line)[1:], shown
    for text in blocks(page, "sh", "yaml", ""):
        for line in re.findall(r"(?:^|&& |- )bisect-trt (.*)", text, re.MULTILINE):
            yield shlex.split(line, comments=True), ""


def calls(runnable):
    found = ((page, words, shown) for page in PAGES for words, shown in commands(page))
    return [
        pytest.param(words, shown, id=page)
        for page, words, shown in found
        if ("fixtures/" in " ".join(words)) == runnable
    ]


def plain(text):
    return ERROR.sub(r"Ne\1", " ".join(text.split()))


@pytest.mark.parametrize(("words", "shown"), calls(runnable=True))
def test_a_command_on_the_fixtures_prints_what_is_shown(command, rtx, tmp_path, words, shown):
    (tmp_path / "fixtures").symlink_to(ROOT / "fixtures")
    status, printed, _ = command(*words, *([] if "--backend" in words else ["--backend", "tensorrt-rtx"]))
    assert (status, printed.partition(":")[0]) in ((0, "AGREE"), (1, "FAULT"))
    assert re.search(".*".join(re.escape(plain(part)) for part in shown.split("...")), plain(printed)), printed
    (folder,) = (path.parent for path in tmp_path.glob("*/report.json"))
    assert plain(printed)[:40] in plain(command("view", folder)[1])


@pytest.mark.parametrize(("words", "shown"), calls(runnable=False))
def test_any_other_command_has_real_flags(words, shown):
    if words[0] == "view":
        assert len(words) == 2
    else:
        name = words[0] if words[0] in ("precision", "diff") else "bisect"
        assert _parser(name).parse_args(words[name != "bisect" :]).model


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[page].read_text(encoding="utf-8")):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], file
