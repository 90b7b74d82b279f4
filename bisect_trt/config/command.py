"""Read a pasted trtexec, tensorrt_rtx or Polygraphy line. The build flags come from the table in build.py."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import InputError
from ..core.text import counted, listing, quoted
from . import shell
from .build import FLAGS
from .script import Call, calls, within
from .spellings import VARIABLES, flag_and_prefix, read_flags, read_variables

Given = dict[str, list[str]]

_PROGRAM = re.compile(r"(?:.*/|!)?(trtexec|tensorrt_rtx|polygraphy)(?:\.exe)?", re.IGNORECASE)
# These only time, log, save or compare. Any other flag that is not read may change the engine, and is refused.
_IGNORED = {
    "trtexec": re.compile(
        r"-v|--(dump\w+|export\w+|save\w+|time[A-Z]\w+|verbose|profilingVerbosity|nvtxMode|separateProfileRun|device"
        r"|iterations|warmUp|duration|sleepTime|idleTime|avgRuns|percentile|streams|infStreams|threads|exposeDMA"
        r"|avgTiming|minTiming|noBuilderCache|noCompilationCache|errorOnTimingCacheMiss|monitorMemory|explicitBatch"
        r"|(use|no)(SpinWait|CudaGraph)|(no|include)DataTransfers|useManagedMemory|persistentCacheRatio|buildOnly"
        r"|skipInference|allocationStrategy|tempdir|tempfileControls|allowGPUFallback|explicitPrecision"
        r"|loadRefOutputs|refPair|atol|rtol|accuracy\w+|runtimeCacheFile|specializeStrategyDS|rtxCudaGraphStrategy"
        r"|cpuOnly|weightStreamingBudget|asyncFileReader|setPluginsToSerialize|ignoreParsedPluginLibs|leanDLLPath)"
    ),
    "polygraphy": re.compile(
        r"-v+|-q+|-o|--(save-[\w-]+|log-\w+|show-[\w-]+|verbos\w+|quiet|silent|output|convert-to|model-type|gen(-script)?"
        r"|[ar]tol|(abs|rel)-tol|[\w-]+-(threshold|tolerance)|check-[\w-]+|compare[\w-]*|postprocess[\w-]*|validate"
        r"|error-quantile|infinities-compare-equal|no-shape-check|fail-fast|load-(outputs|results)|warm-up|iter(ation)?s"
        r"|seed|val-range|(int|float)-(min|max)|use-subprocess|sequential-runners|profiling-verbosity|allow-gpu-fallback"
        r"|(onnx|trt)-(exclude-)?outputs(-by-type)?|allocation-strategy|error-on-timing-cache-miss"
        r"|disable-compilation-cache|weight-streaming-budget)"
    ),
}
# Older or other spellings, and values that only say what the default is.
_ALIASES = {
    "--memory-pool-limit": "--pool-limit",
    "--tensor-datatypes": "--tensor-dtypes",
    "--load-input-data": "--load-inputs",
    "--execution-providers": "--providers",
    "--inputs": "--input-shapes",
    "--timing-cache": "--load-timing-cache",
    "--staticPlugins": "--plugins",
    "--dynamicPlugins": "--plugins",
    "--vc": "--versionCompatible",
    "--weightless": "--stripWeights",
}
_SHORTHANDS = {"--best": ("--fp16", "--int8"), "--stripAllWeights": ("--refit", "--stripWeights")}
# The variables that change a build. Those that no option stands for are refused.
_REFUSED_VARIABLES = re.compile(r"ORT_TENSORRT_\w+|TRT_(INTERNAL|MYELIN|BYPASS)\w+")
_READ_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "LD_PRELOAD", "POLYGRAPHY_USE_TENSORRT_RTX", *VARIABLES)
_VARIABLES = re.compile("|".join((*_READ_VARIABLES, _REFUSED_VARIABLES.pattern)))
_DEFAULTS = re.compile(
    r"--sparsity=disable|--(precision-?[cC]onstraints|hardware-?[cC]ompatibility-?[lL]evel)=(none|NONE)"
    r"|--(useDLACore|maxAuxStreams|maxTactics|l2LimitForTiling)=-1|--(useProfile|optimization-profile)=0|--useRuntime=full"
    r"|--preview=\+(fasterDynamicShapes0805|disableExternalTacticSourcesForCore0805|profileSharing0806)"
    r"|--runtime-?[pP]latform=(?i:same_?as_?build)|--tiling-?[oO]ptimization-?[lL]evel=(0|none|NONE)"
    r"|--(nativeInstanceNorm|ni|preview-features)="
    r"|--graph-optimization-level=ORT_ENABLE_ALL"
)
_SHAPES = {
    "trtexec": ("--minShapes", "--optShapes", "--maxShapes", "--shapes"),
    "polygraphy": ("--trt-min-shapes", "--trt-opt-shapes", "--trt-max-shapes", "--input-shapes"),
}
_WRITE_MODELS = ("-o", "--output", "--save-onnx")
_BOUNDS = ("min_shapes", "opt_shapes", "max_shapes")
_OUR_ADVICE = {
    "--data-loader-script": "A pasted line never runs code. Remove it there, and give it as a flag of bisect-trt.",
    "--calib": "To quantise the model on your data instead, run `bisect-trt precision MODEL --int8 --input DATA`.",
}


@dataclass
class Pasted:
    """`options` are fields of Options. `shapes` size the data, and `best` asks for bf16 where the builder has it."""

    model: str | None = None
    inputs: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    shapes: str | None = None
    best: bool = False
    ignored: list[str] = field(default_factory=list)

    def describe(self) -> str:
        """How the line was understood, in our own flags."""
        words = [self.model or "MODEL", *(f"--input={source}" for source in self.inputs)]
        for name, value in self.options.items():
            if name not in FLAGS:
                words += [f"--{name.replace('_', '-')}={item}" for item in (value if name == "plugins" else [value])]
            elif FLAGS[name].parse:
                words.append(f"{FLAGS[name].ours}={FLAGS[name].text(value)}")
            else:
                words.append(FLAGS[name].ours)
        return (
            f"The line was read as: {shell.join(['bisect-trt', *words])}"
            + (f" (with data of the shapes {self.shapes})" if self.shapes else "")
            + (" (and --bf16, if the builder has it)" if self.best else "")
            + (f". Ignored: {', '.join(self.ignored)}." if self.ignored else "")
        )


def read_command(line: str) -> Pasted:
    program, call, others = _find_program(line)
    tool = "polygraphy" if program == "polygraphy" else "trtexec"
    command = Pasted()
    given = (_polygraphy_flags if tool == "polygraphy" else _trtexec_flags)(call.words, command)
    given = {flag: items for flag, items in given.items() if not _DEFAULTS.fullmatch(f"{flag}={','.join(items)}")}
    command.ignored += [flag for flag in given if _IGNORED[tool].fullmatch(flag)]
    fields, left = read_flags(tool, {flag: items for flag, items in given.items() if flag not in command.ignored})
    options = command.options
    options |= {name: value for name, value in fields.items() if value not in ({}, "", ())}
    _read_shapes(tool, left, command)
    if plugins := [*re.findall(r"[^: ]+", call.variables.get("LD_PRELOAD", "")), *left.pop("--plugins", ())]:
        options["plugins"] = plugins
    if program == "tensorrt_rtx" or call.variables.get("POLYGRAPHY_USE_TENSORRT_RTX") == "1":
        options["backend"] = "tensorrt-rtx"
    # Polygraphy turns TF32 off unless it is asked for, except on TensorRT-RTX and ONNX Runtime.
    tf32 = options.pop("tf32", tool == "trtexec" or "backend" in options)
    if not tf32 or call.variables.get("NVIDIA_TF32_OVERRIDE") == "0":
        options["tf32"] = False
    options |= read_variables(call.variables)
    _drop_void_flags(tool, command)
    command.ignored += [*(name for name in call.variables if not _VARIABLES.fullmatch(name)), *others]
    if refused := [*left, *filter(_REFUSED_VARIABLES.fullmatch, call.variables)]:
        raise InputError(_refusal(tool, refused, left))
    _find_files(command, call.folder)
    return command


def our_spelling(word: str) -> str | None:
    """Our flag for one of trtexec's or Polygraphy's."""
    ours = {
        flag_and_prefix(spelling)[0]: row.ours
        for row in reversed(FLAGS.values())
        for spelling in (row.trtexec, row.polygraphy)
    }
    for flags in _SHAPES.values():
        ours |= dict(zip(flags, ("--min-shapes", "--opt-shapes", "--max-shapes", "--opt-shapes"), strict=True))
    ours |= {
        "--onnx": "MODEL",
        "--loadEngine": "--engine",
        "--plugins": "--plugins",
        "--tf32": "no flag, since TF32 is on",
    }
    ours |= dict.fromkeys(("--loadInputs", "--load-inputs"), "--input")
    flag = word.partition("=")[0]
    return ours.get(_ALIASES.get(flag, flag)) if flag else None


def _find_program(line: str) -> tuple[str, Call, list[str]]:
    """The program, its call, and what else the script runs. A word before the program, such as sudo, is skipped."""
    found, others = [], []
    for call in calls(line, _VARIABLES):
        variables = dict(call.variables)
        for index, word in enumerate(call.words):
            if assigned := re.fullmatch(r"(?:--env=)?([A-Z_][A-Z_\d]*)=(.*)", word):
                variables[assigned[1]] = assigned[2]
            elif (named := _PROGRAM.fullmatch(word)) and (words := call.words[index + 1 :]):
                variables = {name: value for name, value in variables.items() if value}
                found.append((named[1].lower(), Call(words, variables, call.folder)))
                break
        else:
            if call.words and call.words[0].startswith("--"):
                raise InputError(
                    f"A line of --from-command starts with {quoted(call.words[0])}, so a shell would not give that to "
                    "the program. End the line before it with \\, ^ or `, and put no comment between them."
                )
            if _builds(call.words):
                _require_known(call.words[:1])
            others.append(call)
    # A script may also install the tool, look at the model, or time the engine that it has built.
    chosen = [(program, call) for program, call in found if _builds(call.words)] or found
    if len(chosen) != 1:
        advice = "Keep the one that fails." if chosen else "Paste the whole line, in quotes."
        raise InputError(
            f"--from-command needs one trtexec, tensorrt_rtx or polygraphy command, and got {len(chosen)}. {advice}"
        )
    program, call = chosen[0]
    _require_known(_relevant(call.words))
    _require_known(value for name, value in call.variables.items() if _VARIABLES.fullmatch(name))
    count = len(others) + len(found) - 1
    return program, call, [counted(count, "other command")] * bool(count)


def _builds(words: list[str]) -> bool:
    names_model = any(word.endswith(".onnx") or shell.unknowns(word) for word in words)
    return any(word.startswith("--onnx=") for word in words) or (
        names_model and not {"run", "convert"}.isdisjoint(words[:2])
    )


def _relevant(words: list[str]) -> Iterator[str]:
    """All but the values of flags that are ignored, such as the name of a log. A whole word could be any flag."""
    for before, word in zip(["", *words], words, strict=False):
        flag = word.partition("=")[0] if word.startswith("-") else before
        if shell.is_unknown(word) or not any(ignored.fullmatch(flag) for ignored in _IGNORED.values()):
            yield word


def _require_known(words: Iterable[str]) -> None:
    if texts := dict.fromkeys(text for word in words for text in shell.unknowns(word)):
        raise InputError(
            f"The line of --from-command depends on {listing(texts)}, whose value is known only when the script runs. "
            "Write the value in its place."
        )


def _find_files(command: Pasted, folder: str) -> None:
    """The line's paths start at the folder that the script has moved to."""

    def seen(path: str) -> str:
        path = within(folder, path)
        if texts := shell.unknowns(path):
            raise InputError(
                f"The script's cd depends on {listing(texts)}, so its files cannot be found. Remove the cd, and run "
                "bisect-trt in that folder."
            )
        return path

    def in_source(source: str) -> str:
        """trtexec's sources are NAME:FILE, and Polygraphy's a file."""
        return re.sub(r"(^|:)((?:(?<![^:])[A-Za-z]:/)?[^:]+)$", lambda found: found[1] + seen(found[2]), source)

    if folder:
        command.model = command.model and seen(command.model)
        command.inputs = [",".join(map(in_source, source.split(","))) for source in command.inputs]
        for name in command.options.keys() & {"engine", "timing_cache", "plugins"}:
            value = command.options[name]
            command.options[name] = list(map(seen, value)) if name == "plugins" else seen(value)


def _drop_void_flags(tool: str, command: Pasted) -> None:
    """Both tools drop these, with no more than a warning."""
    options = command.options
    void = [] if "precision_constraints" in options else ["layer_precisions", "layer_output_types"]
    if "strongly_typed" in options:
        void = [name for name, row in FLAGS.items() if row.weak]
    for name in filter(options.__contains__, void):
        del options[name]
        why = "in a strongly typed build" if "strongly_typed" in options else "without precision constraints"
        command.ignored.append(f"{flag_and_prefix(getattr(FLAGS[name], tool))[0]} (no effect {why})")


def _trtexec_flags(words: list[str], command: Pasted) -> Given:
    given: Given = {}
    for word in words:
        flag, _, value = word.partition("=")
        if not flag.startswith("-"):
            raise InputError(f"trtexec does not take the word {quoted(word)}. Its flags have the form --name=value.")
        given.setdefault(_ALIASES.get(flag, flag), []).extend(filter(None, value.split(",")))
    command.model = ",".join(given.pop("--onnx", ())) or None
    command.inputs = [",".join(given.pop("--loadInputs"))] if "--loadInputs" in given else []
    if engine := ",".join(given.pop("--loadEngine", ())):
        command.options["engine"] = engine
    command.best = "--best" in given
    for flag, meant in _SHORTHANDS.items():
        given |= {each: [] for each in meant if flag in given}
        given.pop(flag, None)
    if "--workspace" in given:
        given.setdefault("--memPoolSize", []).append(f"workspace:{''.join(given.pop('--workspace'))}")
    return given


def _polygraphy_flags(words: list[str], command: Pasted) -> Given:
    if words[0] not in ("run", "convert"):
        raise InputError(f"--from-command reads `polygraphy run` and `polygraphy convert`, not {quoted(words[0])}.")
    given: Given = {}
    flag = ""
    for word in words[1:]:
        if re.match("--?[a-z]", word):
            flag, _, word = word.partition("=")
            flag = _ALIASES.get(flag, flag)
            given.setdefault(flag, []).extend(filter(None, [word]))
        elif not command.model and (
            not flag or (word.endswith(".onnx") and (given[flag] or flag not in _WRITE_MODELS))
        ):
            command.model = word
        else:
            given.setdefault(flag or word, []).append(word)
    if given.get("--model-type") == ["engine"] or (command.model or "").endswith((".engine", ".plan")):
        command.model, command.options["engine"] = None, command.model
    command.inputs = given.pop("--load-inputs", [])
    if "--workspace" in given:
        given.setdefault("--pool-limit", []).append(f"workspace:{''.join(given.pop('--workspace'))}")
    if given.pop("--obey-precision-constraints", None) is not None:
        given["--precision-constraints"] = ["obey"]
    on_tensorrt, on_ort = (given.pop(runner, None) is not None for runner in ("--trt", "--onnxrt"))
    provider = "".join(given.pop("--providers", ["cpu"])[:1]).lower().removesuffix("executionprovider")
    level = "".join(given.get("--graph-optimization-level", ()))
    if on_ort and not on_tensorrt:
        command.options["backend"] = f"ort:{provider}"
        levels = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED")
        if level in levels and provider != "tensorrt":
            command.options["opt_level"] = levels.index(given.pop("--graph-optimization-level")[0])
    else:
        given.pop("--graph-optimization-level", None)
    return given


def _read_shapes(tool: str, left: Given, command: Pasted) -> None:
    """A bound that is left out is taken from the other shapes in the line, as each tool does."""
    low, best, high, data = (_shapes(flag, left.pop(flag, [])) for flag in _SHAPES[tool])
    # The last of each list that has an input wins.
    orders = [[data, high, best, low], [data, low, high, best], [data, low, best, high]]
    if tool == "polygraphy":
        orders = [[data, low], [data, best], [data, high]]
    for name, order in zip(_BOUNDS, orders, strict=True):
        if bound := {key: shape for shapes in order for key, shape in shapes.items()}:
            command.options[name] = ",".join(f"{key}:{shape}" for key, shape in bound.items())
    if any(best.get(key, shape) != shape for key, shape in data.items()):
        command.shapes = ",".join(f"{key}:{shape}" for key, shape in data.items())


def _shapes(flag: str, items: list[str]) -> dict[str, str]:
    pairs = [item.replace("'", "").rpartition(":")[::2] for item in items]
    shapes = {name: re.sub(r"\s*,\s*", "x", shape.strip("[] ")) or "scalar" for name, shape in pairs}
    if len(shapes) < len(pairs):
        raise InputError(f"{flag} is given for several profiles, and bisect-trt builds one. Keep the one that fails.")
    if not all(name and re.fullmatch(r"\d+(x\d+)*|scalar", shape) for name, shape in shapes.items()):
        raise InputError(f"{flag} cannot be {quoted(','.join(items))}. Give each input's name and all of its sizes.")
    return shapes


def _refusal(tool: str, flags: list[str], given: Given) -> str:
    known = [*_SHAPES[tool], *(flag_and_prefix(getattr(row, tool))[0] for row in FLAGS.values())]
    close = [] if flags[0] in known else difflib.get_close_matches(flags[0], known, 1, 0.9)
    advice = f"Did you mean {close[0]}?" if close else "Remove that from the line, to debug the build without it."
    named = listing(f"{flag}={','.join(given[flag])}" if flag in known else flag for flag in flags)
    return f"bisect-trt cannot build with {named}, which may change the engine. {_OUR_ADVICE.get(flags[0], advice)}"
