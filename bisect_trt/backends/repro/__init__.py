"""A zip's repro.py is one file, put together from the parts for its own runtime. The worker shares some of them."""

import re
from pathlib import Path

from ..child.refusal import headline

__all__ = ["headline", "source"]

_SHARED = ("common.py", "../child/process.py", "../child/refusal.py", "../child/repeats.py")
_ONNX_RUNTIME = ("../child/ort_setup.py", "on_onnxruntime.py")
_TENSORRT = ("../child/trt_log.py", "../child/trt_setup.py", "on_tensorrt.py")
_IMPORT = re.compile(r"^(?:import|from) .*\n", re.MULTILINE)


def source(module: str) -> bytes:
    names = (*_SHARED, *(_ONNX_RUNTIME if module == "onnxruntime" else _TENSORRT), "main.py")
    parts = [(Path(__file__).parent / name).read_text(encoding="utf-8").split('"""', 2) for name in names]
    # common.py imports numpy, so that it can say when that is missing.
    lines = [line for *_, code in parts for line in _IMPORT.findall(code) if not re.match(r"from [._]|.*numpy", line)]
    split = (line.strip().partition("import ") for line in lines)
    imports = {f"{origin}import {name}\n" for origin, _, names in split for name in names.split(", ")}
    ordered = "".join(sorted(imports, key=lambda line: (line.startswith("from"), line)))
    code = "\n\n\n".join(_IMPORT.sub("", code).strip() for *_, code in parts)
    return f'"""{parts[-1][1]}"""\n\nfrom __future__ import annotations\n\n{ordered}\n{code}\n'.encode()
