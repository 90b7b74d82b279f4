"""--help is for the first run, and --help-all for looking a flag up."""

import re
import shlex

import pytest

from bisect_trt.cli import _parser, main
from bisect_trt.config.build import FLAGS


def help_of(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == 0
    return capsys.readouterr().out


def flags(text):
    return set(re.findall(r"^  (?:-\w(?: \w+)?, )?(--[\w-]+)", text, re.MULTILINE))


def test_help_has_the_everyday_flags_and_help_all_every_one(capsys):
    few, every = (flags(help_of(capsys, word)) for word in ("--help", "--help-all"))
    assert {"--input", "--fp16", "--workaround", "--help-all"} <= few < every
    assert len(few) < 20
    assert {flag.ours for flag in FLAGS.values()} | {"--junit", "--engine"} <= every


@pytest.mark.parametrize("command", ["bisect", "precision", "diff"])
def test_each_command_has_three_examples_that_use_the_flags_it_lists(capsys, command):
    start = [] if command == "bisect" else [command]
    text = help_of(capsys, *start, "--help")
    examples = [shlex.split(line) for line in text.partition("examples:\n")[2].partition("\n\n")[0].splitlines()]
    assert len(examples) == 3
    for words in examples:
        _parser(command).parse_args(words[1 + len(start) :])
        assert {word for word in words if word.startswith("--")} <= flags(text)
