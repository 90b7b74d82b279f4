"""Follow a pasted script as its shell would, to learn with which words, variables and folder each program starts.

Every command is taken to succeed. What depends on a test, a loop or a program's output is marked as unknown.
"""

from __future__ import annotations

import copy
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .shell import BASH, CMD, POWERSHELL, SPLIT, recognise, unknown

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.S)
_VARIABLE = re.compile(r"[$%!]\{?(?:env:)?([a-z_]\w*)(?:\[[@*]\])?(?::?[-=]([^}]*))?[}%!]?", re.I)
# trtexec's log starts and ends with its arguments, which it does not quote.
_LOGGED = re.compile(r"&&&& \w+ .*? # (.*)")
_OPENS, _CLOSES = ("if", "for", "while", "until", "case", "select"), ("fi", "done", "esac")
_KEYWORDS = (*_OPENS, "then", "else", "elif", "do", "!")
_DECLARES = ("export", "declare", "typeset", "local", "readonly", "%env")
_MOVES = ("cd", "%cd", "chdir", "pushd", "set-location", "sl", "push-location")
# They may not hand the script's variables on.
_ISOLATES = ("sudo", "docker", "podman", "ssh")
_PRINTS = ("echo", "printf", "write-host", "write-output", "title")


@dataclass
class Call:
    """`variables` are those that the script hands to the program, and `folder` is "" where the script started."""

    words: list[str]
    variables: dict[str, str]
    folder: str


@dataclass
class _State:
    values: dict[str, str] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    folder: str = ""
    earlier_folders: list[str] = field(default_factory=list)
    exports_all: bool = False


def calls(text: str, watched: re.Pattern[str]) -> Iterator[Call]:
    """The programs that a script starts. A command that names a `watched` variable may have changed it."""
    if logged := _LOGGED.search(text):
        return iter([Call(logged[1].replace("\\", "/").split(), {}, "")])
    return _Reader(text, watched).calls()


class _Reader:
    def __init__(self, text: str, watched: re.Pattern[str]) -> None:
        self._shell, self._script = recognise(text)
        self._watched = watched
        self._state = _State()
        self._certain = True

    def calls(self) -> Iterator[Call]:
        outer: list[_State] = []
        depth, tested = 0, False
        for written, operator in self._shell.commands(self._script):
            while written and self._shell is BASH and written[0] in (*_KEYWORDS, *_CLOSES):
                keyword = written.pop(0)
                depth += (keyword in _OPENS) - (keyword in _CLOSES)
                written = ["read", *written[:1]] if keyword in ("for", "select") else written
            name = written[0].lower().lstrip("@!") if written else ""
            if self._shell is CMD and name in ("if", "else", "for"):
                start = next((at for at, word in enumerate(written) if word.lower() in ("set", *_MOVES)), 0)
                written, name, tested = written[start:], written[start].lower(), True
            self._certain = depth <= 0 and not tested
            if name == "exit" and self._certain and not outer:
                return
            if written and not self._changes_state(name, written) and name not in _PRINTS:
                yield self._call(written)
            tested = operator == "||" or (operator == "&&" and (tested or name in ("[", "[[", "test")))
            if self._shell is not BASH:
                depth += (operator in "({") - (operator in ")}") + (name == "goto")
            elif operator == "(":
                outer.append(copy.deepcopy(self._state))
            elif operator == ")" and outer:
                self._state = outer.pop()
            else:
                depth += (operator == "{") - (operator == "}")

    def _call(self, written: list[str]) -> Call:
        state, words = self._state, self._words(written)
        own = [word for word in written if not _ASSIGNMENT.fullmatch(word)]
        for name in re.findall(r"(?<![\w$%{])\w+", " ".join(own)):
            if self._watched.fullmatch(name):
                self._set(name, unknown(name), export=True)
        variables = {name: value for name, value in state.values.items() if name in state.exported}
        if words and (words[0] in _ISOLATES or words[:2] == ["env", "-i"]) and "-E" not in words[:2]:
            variables = {name: value and unknown(f"{name} under {words[0]}") for name, value in variables.items()}
        return Call(words, variables, state.folder)

    def _changes_state(self, name: str, written: list[str]) -> bool:
        """Carry out a command of the shell's own, or say that this is none."""
        state, rest = self._state, written[1:]
        if name in _MOVES:
            self._move(" ".join(word for word in self._words(rest) if not re.fullmatch(r"/[dD]|-[-\w]+", word)), name)
        elif name in ("popd", "pop-location"):
            self._move("-", name)
        elif self._shell is CMD:
            return name == "set" and self._set_in_cmd(rest)
        elif self._shell is POWERSHELL:
            return self._set_in_powershell(" ".join(written))
        elif name == "set":
            switches = {word[0] for word in rest if re.fullmatch(r"[-+]\w*a\w*", word)}
            state.exports_all = "-" in switches or "allexport" in rest or (state.exports_all and not switches)
        elif name in ("read", "unset"):
            for variable in rest:
                self._set(variable, unknown(f"${variable}") if name == "read" else "")
        elif name in _DECLARES or all(map(_ASSIGNMENT.fullmatch, written)):
            for word in rest if name in _DECLARES else written:
                self._assign(word, export=name in ("export", "%env") or "-x" in rest)
        else:
            return False
        return True

    def _assign(self, word: str, export: bool) -> None:
        """In bash, NAME alone exports the value that it has."""
        found = _ASSIGNMENT.fullmatch(word if "=" in word else self._expanded(word))
        if found is None:
            self._state.exported |= {word} if export else set()
            return
        name, adds, text = found.groups()
        # A variable that is added to may start out empty.
        before = self._state.values.setdefault(name, self._get(name))
        if text.startswith("("):
            items = [word for written, _ in BASH.commands(text[1:-1]) for word in self._words(written)]
            value = SPLIT.join(["", *items])
        else:
            value = self._expanded(text).replace(SPLIT, " ")
        self._set(name, before * bool(adds) + value, export)

    def _set_in_cmd(self, written: list[str]) -> bool:
        words = self._words(written)
        asks = bool(words) and words[0].lower() in ("/p", "/a")
        # Quotes around the whole assignment are no part of the value, and those inside it are.
        text = SPLIT.join(words[asks:])
        name, _, value = (text.replace(" ", SPLIT) if "".join(written).startswith('"') else text).partition("=")
        self._set(name, unknown(f"%{name}%") if asks else value, export=True)
        return True

    def _set_in_powershell(self, text: str) -> bool:
        if removed := re.fullmatch(r"remove-item (?:-path )?env:\\?(\w+).*", text, re.I):
            self._set(removed[1], "")
        elif found := re.fullmatch(r"\$\{?(env:)?(\w+)\}? ?(\+?)= ?(.*)", text, re.I | re.S):
            exported, name, adds, value = found.groups()
            literal = re.fullmatch(r"""\d+|"[^"]*"|'[^']*'|\$[\w:]+""", value)
            value = self._expanded(value) if literal else unknown(f"${name}")
            self._set(name, self._get(name) * bool(adds) + value, export=bool(exported))
        return bool(removed or found)

    def _move(self, target: str, command: str) -> None:
        state = self._state
        if target == "-":
            folder = state.earlier_folders.pop() if state.earlier_folders else unknown(command)
        elif not target and self._shell is CMD:
            return
        else:
            state.earlier_folders.append(state.folder)
            folder = within(state.folder, target or self._expanded("~"))
        state.folder = folder if self._certain else unknown(f"{command} {target}")

    def _key(self, name: str) -> str:
        return name if self._shell is BASH else name.upper()

    def _get(self, name: str) -> str:
        return self._state.values.get(self._key(name), os.environ.get(name, ""))

    def _set(self, name: str, value: str, export: bool = False) -> None:
        state, key = self._state, self._key(name)
        state.values[key] = value if self._certain else unknown(name)
        if export or state.exports_all or name in os.environ:
            state.exported.add(key)

    def _value_of(self, text: str) -> str:
        if re.fullmatch(r"(?:\$[({]?|`)pwd[)}`]?|%cd%", text, re.I):
            return within(os.getcwd(), self._state.folder)  # noqa: PTH109
        if text.startswith("`#"):  # A comment in the middle of a command.
            return ""
        if (found := _VARIABLE.fullmatch(text)) is None:
            return unknown(text)
        name, default = found.groups()
        if default is not None:
            return self._get(name) or self._expanded(default)
        if self._key(name) in self._state.values or name in os.environ:
            return self._get(name)
        return "" if text.lower() == "$null" else unknown(text)

    def _expanded(self, written: str) -> str:
        return _from_home(self._shell.expanded(written, self._value_of), written)

    def _words(self, written: list[str]) -> list[str]:
        words = [self._expanded(word) for word in written]
        # An assignment before a program is not split.
        words = [
            word.replace(SPLIT, " ") if _ASSIGNMENT.match(raw) else word
            for raw, word in zip(written, words, strict=True)
        ]
        return [part for word in words for part in word.split(SPLIT) if part]


def _from_home(word: str, written: str) -> str:
    return Path.home().as_posix() + word[1:] if re.match(r"~(?![^/\\])", written) else word


def within(folder: str, path: str) -> str:
    """A path as it is seen from a folder. Both have forward slashes."""
    return path if re.match("[A-Za-z]:/", path) else posixpath.join(folder, path).rstrip("/") or "/"
