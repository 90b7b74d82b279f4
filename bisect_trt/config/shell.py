"""The words of bash, cmd and PowerShell: how each splits, quotes and expands them. Nothing is run."""

from __future__ import annotations

import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..core.errors import InputError

# Marks inside an expanded word: where it splits into several, and either side of text whose value is not known.
SPLIT, _UNKNOWN = "\x1f", "\0"
# What web pages and word processors make of quotes and spaces.
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u00a0", "''\"\" ", "\r\ufeff\0")
_PROMPT = re.compile(r"^(?:\([\w.-]+\) )?(?:PS(?: [^>\n]*)?>|[A-Za-z]:\\[^>\n\"]*>|\S+@\S+:\S*[$#] |\$ |>> )", re.M)
_HERE_DOCUMENT = re.compile(r"<<-?\s*['\"]?(\w+)['\"]?([^\n]*)\n.*?^\s*\1$", re.M | re.S)
_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"


@dataclass(frozen=True)
class Shell:
    """Each field is a regular expression. `signs` show that a script is in this shell's language."""

    signs: str
    escape: str
    comment: str
    expansion: str
    single_quoted: str = "'[^']*'"
    separators: str = ";"

    def commands(self, script: str) -> Iterator[tuple[list[str], str]]:
        """The words of each command as they are written, less redirections, and the operator that ends it."""
        # A pasted continuation may have spaces after it, or have lost its line break.
        gap = rf"[ \t]+|{self.escape}[ \t]*\n|{self.escape}(?=[ \t]|\Z)|{self.comment}"
        plain = rf"[^\s\"|&<>(){self.separators}{self.escape}{chr(39) * (self is not CMD)}]"
        piece = rf"{self.escape}[ \t]*\n(?!-)|{self._quoting}|{plain}"
        word = rf"(?:{piece})(?:{piece}|(?<==){_PARENTHESES}|\([^()\s]*\))*"
        tokens = rf"{gap}|(?P<redirection>[\d&*]?[<>]+&?)|(?P<operator>&&|\|[|&]?|[&()\n{self.separators}])"
        words: list[str] = []
        redirected = False
        for token in re.finditer(rf"{tokens}|(?P<word>{word})|(?P<stray>\S)", script + "\n\n", re.M | re.I):
            if token["stray"]:
                raise InputError("The line of --from-command has a quote that is never closed. Paste all of it.")
            if token["operator"] or token["word"] in ("{", "}"):
                yield words, token[0]
                words = []
            # The end of a placeholder such as <engine> redirects nothing.
            elif token["word"] and (not redirected or token[0].startswith("-")):
                words.append(token[0])
            redirected = bool(token["redirection"]) if token.lastgroup else redirected

    def expanded(self, word: str, value_of: Callable[[str], str]) -> str:
        """The word without its quotes. `value_of` gets each variable or substitution as it is written."""

        def replace(found: re.Match[str], quoted: bool) -> str:
            text = found[0]
            if re.fullmatch(self.expansion, text, re.I):
                value = value_of(text)
                if quoted:
                    return value if "[@]" in text else value.replace(SPLIT, " ")
                return re.sub(rf"{_UNKNOWN}.*?{_UNKNOWN}|\s+", _split_at_space, value) if self is BASH else value
            if text[0] == '"':
                inner = rf"{self.expansion}|{self._escaped_in_quotes}|\\"
                return re.sub(inner, lambda found: replace(found, True), text[1:-1], flags=re.I)
            if text[0] == "'":
                return re.sub(r"\\(?=[\w.])", "/", text[1:-1])
            # No shell has a use for a backslash before a letter, so that is a Windows path.
            return "/" + text[1:] if re.fullmatch(r"\\[\w.]?", text) else text[1:] * ("\n" not in text)

        pieces = rf"{self.escape}[ \t]*\n|{self._quoting}|\\"
        return re.sub(pieces, lambda found: replace(found, False), word, flags=re.I)

    @property
    def _escaped_in_quotes(self) -> str:
        return "(?!)" if self is CMD else rf"{self.escape}[\"$`\\\n]"

    @property
    def _quoting(self) -> str:
        double = rf'"(?:{self._escaped_in_quotes}|\${_PARENTHESES}|(?!{self._escaped_in_quotes}|\$\()[^"])*"'
        return rf"{self.escape}\S|{self.escape} (?![ -])|{self.expansion}|{double}|{self.single_quoted}"


BASH = Shell(
    signs=r"\A#!|[ ,]\\[ \t]*$|^\s*export ",
    escape=r"\\",
    comment="#.*",
    expansion=rf"\$(?:\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}|{_PARENTHESES}|[a-z_]\w*|[\d@*])|`[^`]*`",
)
CMD = Shell(
    signs=r"[ ,]\^(?:\s|\Z)|\^\s*\n\s*-|(?<![+%\w])%(?:\w\w+%|~)"
    r"|(?:^|&)\s*(?:@\w|rem\b|::|set\s+[\"/]?\w+[= ]|cd /d|pause\s*$)",
    escape=r"\^",
    comment=r"(?:@?rem\b|::)(?=\s|$|(?<=:)).*",
    expansion=r"%\w+(?::[^%\s]*)?%|%%?~?\w+|%\*|!\w+!",
    single_quoted="(?!)",
    separators="",
)
POWERSHELL = Shell(
    signs=r"\$\{?env:|[ ,]`(?:\s|\Z)|`\s*\n\s*-|^PS[ >]|^\s*(?:\$\w+\s*=|& |<#)"
    r"|\b(?:set|push)-location\b|\bwrite-host\b",
    escape="`",
    comment=r"<#[\s\S]*?#>|#.*",
    expansion=rf"\$(?:\{{[^}}]*\}}|{_PARENTHESES}|(?:env:)?\w+)|@{_PARENTHESES}|(?<!\S)@\w+",
)


def recognise(text: str) -> tuple[Shell, str]:
    """The shell that a pasted text is for, and the script in it."""
    text = re.sub(r"(?<!\S)-?[\u2013\u2014]-?(?=\w)", "--", text.translate(_TYPOGRAPHY)).strip()
    # Before the only command, a # is root's prompt.
    if "\n" not in re.sub(r"\\[ \t]*\n", "", text):
        text = text.removeprefix("# ")
    code = re.sub(r"(?<![^\s])#(?!!).*", "", text)
    found = next((shell for shell in (BASH, POWERSHELL, CMD) if re.search(shell.signs, code, re.M | re.I)), None)
    # Where a drive's letter is the only sign, PowerShell reads the line as cmd would, and knows more quotes.
    shell = found or (POWERSHELL if re.search(r"\b[A-Za-z]:\\", code) else BASH)
    return shell, _HERE_DOCUMENT.sub(r"\2", _PROMPT.sub("", text))


def unknown(text: str) -> str:
    """Stands in a word for something whose value the script does not tell."""
    return f"{_UNKNOWN}{text.replace(_UNKNOWN, '')}{_UNKNOWN}"


def unknowns(word: str) -> list[str]:
    return word.split(_UNKNOWN)[1::2]


def is_unknown(word: str) -> bool:
    """Whether nothing at all is known of a word."""
    return bool(word) and not any(word.split(_UNKNOWN)[::2])


def _split_at_space(found: re.Match[str]) -> str:
    return SPLIT if found[0].isspace() else found[0]


def join(words: Sequence[str], variables: Mapping[str, str] | None = None) -> str:
    """For this machine's shell. Words such as NAME=1 before the program set variables too."""
    words = [*map("=".join, (variables or {}).items()), *words]
    count = next(index for index, word in enumerate(words) if not re.match(r"[A-Z_\d]+=", word))
    if sys.platform == "win32":
        return "".join(f'set "{word}" && ' for word in words[:count]) + subprocess.list2cmdline(words[count:])
    settings = (f"{name}={shlex.quote(value)} " for name, _, value in (word.partition("=") for word in words[:count]))
    return "".join(settings) + shlex.join(words[count:])
