"""The machine, as this interpreter sees it: the GPU, the driver, the installed packages and the kernel."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import re
import sys
from importlib import metadata

_RELEVANT = re.compile(r"tensorrt|onnx|polygraphy|numpy$|nvidia-(cuda-runtime|cudnn|cublas)|cuda-toolkit")
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76


def describe_machine() -> dict[str, str]:
    return {"python": platform.python_version(), "os": platform.platform(), **_gpu(), **_driver()}


def installed_packages() -> dict[str, str]:
    found = {re.sub(r"[_.]", "-", item.metadata["Name"] or "").lower(): item for item in metadata.distributions()}
    return {name: item.version for name, item in sorted(found.items()) if _RELEVANT.match(name)}


def expose_cuda_runtime() -> None:
    """Polygraphy searches this variable for the CUDA runtime, but not the folder where CUDA 13's wheel puts it."""
    variable = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
    with contextlib.suppress(metadata.PackageNotFoundError):
        files = metadata.files("nvidia-cuda-runtime") or ()
        folders = {str(file.locate().parent) for file in files if re.match(r"libcudart\.so|cudart64_", file.name)}  # type: ignore[attr-defined]
        os.environ[variable] = os.pathsep.join(filter(None, (os.environ.get(variable), *folders)))


def cuda_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _gpu() -> dict[str, str]:
    cuda = cuda_driver()
    if cuda is None:
        return {}
    device, version, major, minor = (ctypes.c_int() for _ in range(4))
    if cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), 0):
        return {}
    name = ctypes.create_string_buffer(256)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDriverGetVersion(ctypes.byref(version))
    cuda.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
    return {
        "gpu": name.value.decode(),
        "compute_capability": f"{major.value}.{minor.value}",
        "driver_cuda": f"{version.value // 1000}.{version.value % 1000 // 10}",
    }


def _driver() -> dict[str, str]:
    with contextlib.suppress(OSError):
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        version = ctypes.create_string_buffer(96)
        if not nvml.nvmlInit_v2() and not nvml.nvmlSystemGetDriverVersion(version, len(version)):
            return {"driver": version.value.decode()}
    return {}
