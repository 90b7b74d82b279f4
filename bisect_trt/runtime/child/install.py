"""The command that installs each runtime."""

_PACKAGES = {
    "tensorrt": "tensorrt polygraphy",
    "tensorrt-rtx": "tensorrt-rtx polygraphy",
    "ort:cpu": "onnxruntime",
}


def install_hint(backend: str) -> str:
    if backend == "auto":
        return (
            "Install one with `pip install tensorrt polygraphy` or, on a machine with no GPU or an RTX card, "
            "`pip install tensorrt-rtx polygraphy`."
        )
    if backend in _PACKAGES:
        return f"Install it with `pip install {_PACKAGES[backend]}`."
    extra = " tensorrt" if backend == "ort:tensorrt" else ""
    return f"Install it with `pip uninstall onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'{extra}`."
