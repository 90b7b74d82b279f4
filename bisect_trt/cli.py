"""The command line: arguments in, exit status out."""

from __future__ import annotations

import argparse
import dataclasses
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TextIO

from .api import bisect_with
from .backends import BACKENDS
from .config.build import FLAGS
from .config.command import our_spelling, read_command
from .core.errors import BisectError, InputError, SetupError, machine_errors
from .core.results import Report
from .core.signals import STOP_SIGNALS, stop_handler
from .core.text import printable
from .core.version import VERSION
from .report.folder import DEFAULT_NAME, load_report, report_json
from .report.terminal import make_console, print_report, progress_line
from .run.options import Command, Options, foreign_options
from .run.supervisor import supervise

_DESCRIPTION = """Find the first node that TensorRT gets wrong in an ONNX model, say why,
and write a small verified repro."""
_EPILOG = """examples:
  bisect-trt model.onnx --input data.npz
  bisect-trt model.onnx --input data.npz --fp16 --workaround
  bisect-trt --from-command 'trtexec --onnx=model.onnx --fp16' --input data.npz

other commands:
  bisect-trt precision MODEL   repair what fp16, bf16 or INT8 loses
  bisect-trt diff GOOD OTHER   find where two versions of a model part
  bisect-trt view DIR          browse a saved report
  bisect-trt doctor            check the installation

exit status: 0 the two agree, 1 a fault was found, 2 bad usage or input,
3 nothing could be concluded"""

_PRECISION = """Hold a model in fp16, bf16 or INT8 to an accuracy budget, and write one that meets it
with the fewest nodes in higher precision. Needs no GPU, but proves the result on one."""
_PRECISION_EPILOG = """examples:
  bisect-trt precision model.onnx --input samples/
  bisect-trt precision model.onnx --input samples/ --accuracy logits:top1=0.99
  bisect-trt precision model.onnx --input samples/ --int8 --accuracy top1=0.99

exit status: 0 the model meets the budget, 1 it does not, 2 bad usage or input,
3 that cannot be told"""

_DIFF = """Find the first node at which a converted, simplified or quantised ONNX model parts from
the good one. Lost precision is a fault only if it misses --accuracy. Needs no GPU."""
_DIFF_EPILOG = """examples:
  bisect-trt diff model.onnx simplified.onnx
  bisect-trt diff model.onnx fp16.onnx --input data.npz
  bisect-trt diff model.onnx int8.onnx --input samples/ --accuracy top1=0.99

exit status: 0 the two agree, 1 they part, 2 bad usage or input,
3 nothing could be concluded"""

_TEXTS = {
    "bisect": ("bisect-trt", "MODEL", _DESCRIPTION, _EPILOG),
    "precision": ("bisect-trt precision", "MODEL", _PRECISION, _PRECISION_EPILOG),
    "diff": ("bisect-trt diff", "GOOD OTHER", _DIFF, _DIFF_EPILOG),
}
# What --help lists. --help-all lists the rest too.
_EVERYDAY = {
    *("help", "help_all", "good", "model", "input", "output", "accuracy", "backend", "from_command"),
    *("min_shapes", "opt_shapes", "max_shapes", "build_only", "time_limit", "workaround", "anonymize"),
    *(name for name, flag in FLAGS.items() if flag.everyday),
}


class _Output:
    """A standard stream whose failure is noted and not raised, so that the run still ends with a saved report."""

    def __init__(self, stream: TextIO | None) -> None:
        self.error: OSError | None = None
        self._stream = stream or io.StringIO()
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            self.error = error
        return len(text)

    def flush(self) -> None:
        """Each write has done so."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def program() -> int:
    """The command, in a process of its own."""
    sys.stdout = output = _Output(sys.stdout)
    sys.stderr = _Output(sys.stderr)
    for number in STOP_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice to ignore one stands.
            signal.signal(number, signal.default_int_handler)
    # A signal that comes while Python exits must not replace the verdict's status.
    with stop_handler(afterwards=signal.SIG_IGN):
        try:
            status = main(sys.argv[1:])
        except SystemExit as stop:  # From argparse.
            status = int(stop.code or 0)
    if output.error is None:
        return status
    cause = "the pipe was closed" if isinstance(output.error, BrokenPipeError) else output.error.strerror
    return _fail(f"Cannot write to standard output: {cause}. `bisect-trt view DIR` shows a saved report.", 3)


_supervised = partial(bisect_with, supervise)


def main(arguments: Sequence[str], search: Callable[..., Report] = _supervised) -> int:
    words = list(arguments)
    commands: dict[str, Callable[[list[str]], int]] = {
        "view": _view,
        "doctor": _doctor,
        "precision": partial(_bisect, search=search, command="precision"),
        "diff": partial(_bisect, search=search, command="diff"),
    }
    try:
        with machine_errors():
            return commands[words[0]](words[1:]) if words and words[0] in commands else _bisect(words, search)
    except BisectError as error:
        return _fail(str(error), error.exit_status)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 3)
    except Exception as error:
        # Python's own status for an uncaught error is 1, which here would mean that a fault was found.
        if os.environ.get("BISECT_TRT_DEBUG"):
            raise
        return _fail(f"This is a bug in bisect-trt: {error!r}. Set BISECT_TRT_DEBUG=1 for the traceback.", 3)


def _fail(message: str, status: int) -> int:
    print(f"bisect-trt: {printable(message, keep_lines=True)}", file=sys.stderr)
    return status


def _bisect(words: list[str], search: Callable[..., Report], command: Command = "bisect") -> int:
    parser = _parser(command, lists_all="--help-all" in words)
    given, extra = parser.parse_known_args(words)
    for word in extra:
        if ours := our_spelling(word):
            flag = printable(word.partition("=")[0])
            raise InputError(f"{flag} is another tool's flag. Use {ours}, or paste the whole line into --from-command.")
    if given.model is given.from_command is None:
        parser.error("the following arguments are required: MODEL")
    if extra:
        hint = ". Put a glob in quotes, as in --input 'data/*.npy'" if all(map(os.path.exists, extra)) else ""
        parser.error(f"unrecognized arguments: {printable(' '.join(extra[:8]))}{hint}")
    options = Options(**{field.name: getattr(given, field.name) for field in dataclasses.fields(Options)})
    if options.from_command is not None:
        print(printable(read_command(options.from_command).describe()), file=sys.stderr)
    try:
        with progress_line(make_console(stderr=True)) as progress:
            report = search(given.model, given.input, given.output, options, progress, command, given.good)
    except SetupError as error:
        if given.json and error.report:
            print(report_json(error.report))
        raise
    if given.json:
        print(report_json(report))
    print_report(report, make_console(stderr=given.json))
    return report.exit_status


def _view(words: list[str]) -> int:
    parser = argparse.ArgumentParser("bisect-trt view", description="Browse a saved report. Needs no GPU or model.")
    parser.add_argument("directory", metavar="DIR", help="the folder that a run wrote")
    report = load_report(parser.parse_args(words).directory)
    if sys.stdin.isatty() and sys.stdout.isatty():
        from .report.viewer import view

        view(report)
    else:
        print_report(report, make_console(), every_row=True)
    return 0


def _doctor(words: list[str]) -> int:
    parser = argparse.ArgumentParser("bisect-trt doctor", description="Check the runtimes, the GPU and the driver.")
    parser.add_argument("--python", metavar="PATH", help="check the backends in this interpreter")
    python = parser.parse_args(words).python
    from .report.checkup import print_checkup
    from .studies.doctor import examine

    checkup = examine(python)
    print_checkup(checkup, make_console())
    return 3 if checkup.problems else 0


def _parser(command: Command = "bisect", lists_all: bool = False) -> argparse.ArgumentParser:
    precision, (name, files, description, epilog) = command == "precision", _TEXTS[command]
    parser = argparse.ArgumentParser(
        name,
        usage=f"%(prog)s {files} [--input DATA]... [-o DIR] [options]",
        description=description,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--help-all", action="help", help="list every option, not only the everyday ones")
    parser.set_defaults(good=None)
    if command == "diff":
        add("good", metavar="GOOD", help="the .onnx file that is right")
        add("model", metavar="OTHER", help="the .onnx file to hold to it")
    else:
        add("model", metavar="MODEL", nargs="?", help="the .onnx file")
    add(
        "--input",
        metavar="DATA",
        action="append",
        help="npz, npy, NAME=FILE, JSON, a folder or a quoted glob (default: seeded random data)",
    )
    add("--data-loader-script", metavar="FILE", help="take samples from load_data() in this script, as Polygraphy does")
    add("-o", "--output", metavar="DIR", help=f"a new or empty folder for the report (default: {DEFAULT_NAME})")
    add("--json", action="store_true", help="print report.json alone on standard output")
    add("--junit", metavar="FILE", help="also write JUnit XML, with a case for each sample and finding")
    add(
        "--accuracy",
        metavar="[OUTPUT:]METRIC=VALUE",
        action="append",
        default=[],
        help="a budget, such as l2=1e-2, logits:top1=0.99, kl=1e-3 or boxes=0.95" + " (default: l2=1e-2)" * precision,
    )
    add("--metric", metavar="FILE.py:FUNCTION", action="append", default=[], help="your own score, for --accuracy")
    add("--carry", metavar="OUTPUT=INPUT", action="append", default=[], help="feed an output back at each step")
    add("--steps", metavar="N", type=int, help="how many steps --carry runs")
    add("--float-model", metavar="FILE", help="the original of a Q/DQ model, so that its weights count too")
    add("--version", action="version", version=f"bisect-trt {VERSION}")

    add = parser.add_argument_group("the two sides").add_argument
    add(
        "--backend",
        choices=BACKENDS,
        metavar="NAME",
        help=f"the side under test: {', '.join(BACKENDS)} (default: tensorrt, else tensorrt-rtx)",
    )
    add("--python", metavar="PATH", help="run the backend in this interpreter")
    add(
        "--reference", choices=("auto", "cuda", "cpu"), default="auto", help="where ONNX Runtime computes the reference"
    )
    add("--plugins", metavar="LIB", action="append", default=[], help="load a plugin library into the backend")

    add = parser.add_argument_group("build settings; give those of your own engine").add_argument
    add("--from-command", metavar="LINE", help="your trtexec or Polygraphy line, in quotes; it is read, never run")
    for name, flag in FLAGS.items():
        if flag.parse:
            add(flag.ours, dest=name, metavar=flag.metavar, help=flag.help)
        else:
            add(flag.ours, dest=name, action="store_false" if getattr(Options, name) else "store_true", help=flag.help)
    for bound in ("min", "opt", "max"):
        add(f"--{bound}-shapes", metavar="S", help=f"the profile's {bound} shapes, as in x:1x3x224x224,y:1x8")

    add = parser.add_argument_group("the search").add_argument
    add("--build-only", action="store_true", help="only check that the model builds")
    add("--sweep", action="store_true", help="also try shapes across the profile, made from the samples")
    add("--atol", metavar="A", type=float, help="judge by this absolute tolerance, not by measured rounding")
    add("--rtol", metavar="R", type=float, help="judge by this relative tolerance, not by measured rounding")
    add("--time-limit", metavar="SECONDS", type=float, help="stop then, and write the best repro so far")
    add(
        "--timeout",
        metavar="SECONDS",
        type=float,
        help="call one build or run a hang after this long (default: 1800 and 120)",
    )
    add(
        "--memory-budget",
        metavar="SIZE",
        default=Options.memory_budget,
        help="memory for tensors, beyond which they go to disk (default: %(default)s)",
    )

    add = parser.add_argument_group("after a finding").add_argument
    add("--anonymize", action="store_true", help="strip names, metadata and real values from the repro")
    add("--workaround", action="store_true", help="look for a model or flags that work, and verify them")
    add("--retry-with", metavar="PYTHON", action="append", default=[], help="also run the repro in this interpreter")

    add = parser.add_argument_group("faults outside the model").add_argument
    add("--observed", metavar="DATA", action="append", help="the outputs of your own program")
    add("--expected", metavar="DATA", action="append", help="the outputs of the training framework")
    add("--engine", metavar="FILE", help="your prebuilt engine; it is executable code, so only give one you trust")
    # The other commands' flags are still parsed, so that the refusal can say where they belong.
    hidden = {*foreign_options(command), *["workaround"] * precision}
    for action in parser._actions:
        if action.dest in hidden or not (lists_all or action.dest in _EVERYDAY):
            action.help = argparse.SUPPRESS
    return parser
