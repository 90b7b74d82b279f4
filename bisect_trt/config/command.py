"""Read a pasted trtexec, tensorrt_rtx or Polygraphy line. The build flags come from the table in build.py."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import InputError
from ..core.text import listing, quoted
from . import shell
from .build import FLAGS
from .spellings import flag_and_prefix, read_flags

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
        r"|loadRefOutputs|refPair|atol|rtol|accuracy\w+|runtimeCacheFile|specializeStrategyDS|rtxCudaGraphStrategy)"
    ),
    "polygraphy": re.compile(
        r"-v+|-q+|-o|--(save-[\w-]+|log-\w+|show-[\w-]+|verbos\w+|quiet|silent|output|convert-to|model-type|gen(-script)?"
        r"|[ar]tol|(abs|rel)-tol|[\w-]+-(threshold|tolerance)|check-[\w-]+|compare[\w-]*|postprocess[\w-]*|validate"
        r"|error-quantile|infinities-compare-equal|no-shape-check|fail-fast|load-(outputs|results)|warm-up|iter(ation)?s"
        r"|seed|val-range|(int|float)-(min|max)|use-subprocess|sequential-runners|profiling-verbosity|allow-gpu-fallback"
        r"|onnx-(exclude-)?outputs|allocation-strategy|error-on-timing-cache-miss|disable-compilation-cache)"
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
}
_DEFAULTS = re.compile(
    r"--sparsity=disable|--(precision-?[cC]onstraints|hardware-?[cC]ompatibility-?[lL]evel)=(none|NONE)"
    r"|--(useDLACore|maxAuxStreams|maxTactics)=-1|--(useProfile|optimization-profile)=0|--useRuntime=full"
    r"|--preview=\+(fasterDynamicShapes0805|disableExternalTacticSourcesForCore0805|profileSharing0806)"
    r"|--graph-optimization-level=ORT_ENABLE_ALL"
)
_SHAPES = {
    "trtexec": ("--minShapes", "--optShapes", "--maxShapes", "--shapes"),
    "polygraphy": ("--trt-min-shapes", "--trt-opt-shapes", "--trt-max-shapes", "--input-shapes"),
}
_WRITE_MODELS = ("-o", "--output", "--save-onnx")
_BOUNDS = ("min_shapes", "opt_shapes", "max_shapes")
_OUR_ADVICE = {
    "--loadEngine": "Paste the line that built it, and give the engine as --engine.",
    "--data-loader-script": "A pasted line never runs code. Remove it there, and give it as a flag of bisect-trt.",
    "--trt-outputs": "Remove it: bisect-trt looks at the inner tensors by itself.",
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
    program, variables, words = _find_program(line)
    tool = "polygraphy" if program == "polygraphy" else "trtexec"
    command = Pasted()
    given = _polygraphy_flags(words, command) if tool == "polygraphy" else _trtexec_flags(words, command)
    given = {flag: items for flag, items in given.items() if not _DEFAULTS.fullmatch(f"{flag}={','.join(items)}")}
    fields, left = read_flags(tool, given)
    options = command.options
    options |= {name: value for name, value in fields.items() if value not in ({}, "")}
    _read_shapes(tool, left, command)
    preloaded = re.findall(r"[^: ]+", variables.get("LD_PRELOAD", ""))
    if plugins := [*preloaded, *left.pop("--plugins", ())]:
        options["plugins"] = plugins
    if program == "tensorrt_rtx" or variables.get("POLYGRAPHY_USE_TENSORRT_RTX") == "1":
        options["backend"] = "tensorrt-rtx"
    # Polygraphy turns TF32 off unless it is asked for, except on TensorRT-RTX and ONNX Runtime.
    tf32 = options.pop("tf32", tool == "trtexec" or "backend" in options)
    if not tf32 or variables.get("NVIDIA_TF32_OVERRIDE") == "0":
        options["tf32"] = False
    # Both tools drop these, with no more than a warning.
    void = [] if "precision_constraints" in options else ["layer_precisions", "layer_output_types"]
    if "strongly_typed" in options:
        void = [name for name, row in FLAGS.items() if row.weak]
    for name in filter(options.__contains__, void):
        del options[name]
        why = "in a strongly typed build" if "strongly_typed" in options else "without precision constraints"
        command.ignored.append(f"{flag_and_prefix(getattr(FLAGS[name], tool))[0]} (no effect {why})")
    command.ignored += [flag for flag in left if _IGNORED[tool].fullmatch(flag)]
    refused = [flag for flag in left if flag not in command.ignored]
    if refused := refused + [name for name in variables if name.startswith("ORT_TENSORRT_")]:
        raise InputError(_refusal(tool, refused, left))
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


def _find_program(line: str) -> tuple[str, dict[str, str], list[str]]:
    """Whatever stands before the program is passed over: a prompt, sudo, or the prefix of trtexec's own log."""
    found = []
    variables: dict[str, str] = {}
    for words in shell.split(line):
        for index, word in enumerate(words):
            if (program := _PROGRAM.fullmatch(word)) and words[index + 1 :]:
                found.append((program[1].lower(), words[index + 1 :]))
                break
            if not found and re.match(r"[A-Z_\d]+=", word):
                variables.update([word.partition("=")[::2]])
    if len(found) != 1:
        raise InputError(
            f"--from-command needs one trtexec, tensorrt_rtx or polygraphy command, and got {len(found)}. "
            "Paste the whole line, in quotes."
        )
    return found[0][0], variables, found[0][1]


def _trtexec_flags(words: list[str], command: Pasted) -> Given:
    given: Given = {}
    for word in words:
        flag, _, value = word.partition("=")
        if not flag.startswith("-"):
            raise InputError(f"trtexec does not take the word {quoted(word)}. Its flags have the form --name=value.")
        given.setdefault(_ALIASES.get(flag, flag), []).extend(filter(None, value.split(",")))
    command.model = ",".join(given.pop("--onnx", ())) or None
    command.inputs = [",".join(given.pop("--loadInputs"))] if "--loadInputs" in given else []
    if given.pop("--best", None) is not None:
        command.best = True
        given |= {"--fp16": [], "--int8": []}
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
