"""A command line as a POSIX or a Windows shell takes it. Nothing is expanded or run."""

from __future__ import annotations

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence

from ..core.errors import InputError

# What web pages and word processors make of quotes and spaces.
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u00a0", "''\"\" ")
# A POSIX shell has no use for a backslash before a letter, so that is a Windows path.
_WINDOWS_PATH = re.compile(r"\\[\w.]")
_REDIRECTION = re.compile("&?[<>]+&?")


def split(line: str) -> list[list[str]]:
    """The words of each command in a line, less redirections and comments."""
    line = re.sub(r"(?<!\S)-?[\u2013\u2014]-?(?=\w)", "--", line.translate(_TYPOGRAPHY))
    line = re.sub(r"[\\^`][ \t]*\r?\n", "\0", line)
    # Pasted into one line, a continuation's character stands alone.
    line = re.sub(r"(?<!\S)[\\^`](?!\S)", " ", re.sub(r"\0(?=-)", " ", line).replace("\0", ""))
    line = line.replace("\\", "/") if _WINDOWS_PATH.search(line) else line
    lexer = shlex.shlex(re.sub(r"(?<!\S)\d>", ">", line), posix=True, punctuation_chars="|&;<>")
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError:
        raise InputError("The line of --from-command has a quote that is never closed. Paste all of it.") from None
    commands: list[list[str]] = [[]]
    for before, word in zip(["", *words], words, strict=False):
        if word in ("|", "|&", "||", "&", "&&", ";", "#"):
            commands.append([])
        elif not _REDIRECTION.fullmatch(word):
            # The > of a prompt redirects nothing, and nor does that of a placeholder such as <engine> before a flag.
            redirected = _REDIRECTION.fullmatch(before) and any(other.startswith("-") for other in commands[-1])
            if word.startswith("-") or not redirected:
                commands[-1].append(word)
    return commands


def join(words: Sequence[str]) -> str:
    """For this machine's shell. Words such as NAME=1 before the program set variables."""
    count = next(index for index, word in enumerate(words) if not re.match(r"[A-Z_\d]+=", word))
    if sys.platform == "win32":
        return "".join(f'set "{word}" && ' for word in words[:count]) + subprocess.list2cmdline(words[count:])
    variables = (f"{name}={shlex.quote(value)} " for name, _, value in (word.partition("=") for word in words[:count]))
    return "".join(variables) + shlex.join(words[count:])
