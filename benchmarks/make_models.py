"""Write the healthy models of the false-blame benchmark, each with its inputs.

MiniLM and its quantised forms need huggingface_hub, tokenizers and onnxruntime. The others also need torch,
torchvision, safetensors, onnxscript and transformers. MiniLM, DINOv2, Whisper and ResNet-18 have trained weights, and
are downloaded from Hugging Face.
Usage: python benchmarks/make_models.py FOLDER [NAME...]
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from tokenizers import Tokenizer

MINILM = "Xenova/all-MiniLM-L6-v2"
LENGTH = 32
SENTENCES = [
    ("The engine gives all zeros on the new GPU.", "Which layer is it?"),
    ("The bridge was closed for repairs all winter.", "Heavy rain delayed the harvest, and wheat rose by a tenth."),
    ("Which planet is closest to the sun?", "The soup was cold and the bread was stale."),
    ("Please leave the keys on the kitchen table.", "A lighthouse keeper collects old maps of places he never saw."),
    ("She walks to the station and buys a ticket.", "Twelve times seven is 84."),
    ("The court will hear the appeal in March, its clerk said on Friday.", "Thanks, that fixed it!"),
]


def sentence_samples():
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # Since tokenizers 1.0, only the compiled form encodes.
        tokenizer = tokenizer.compile()
    for pair in SENTENCES:
        ids = np.zeros((len(pair), LENGTH), np.int64)  # 0 is the padding token.
        for row, sentence in zip(ids, pair, strict=True):
            tokens = list(tokenizer.encode(sentence).ids)[:LENGTH]
            row[: len(tokens)] = tokens
        yield {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = sentence_samples()

    def get_next(self):
        return next(self.samples, None)


def minilm(folder, convert):
    with tempfile.TemporaryDirectory() as scratch:
        # The quantiser writes beside its source, which must not be the download cache.
        source = shutil.copyfile(hf_hub_download(MINILM, "onnx/model.onnx"), Path(scratch, "float.onnx"))
        convert(source, folder / "model.onnx")
    for index, sample in enumerate(sentence_samples()):
        np.savez(folder / f"sample-{index}.npz", **sample)
    shutil.copy(folder / "sample-0.npz", folder / "inputs.npz")


def quantize_static(source, target):
    quantization.quantize_static(source, target, Calibration(), quantization.QuantFormat.QDQ)


MINILM_FORMS = {
    "minilm": shutil.copyfile,
    "minilm_static": quantize_static,
    "minilm_dynamic": quantization.quantize_dynamic,
}
TORCH_MODELS = ("mobilenet", "lstm", "unet", "dinov2", "whisper", "resnet18")

if __name__ == "__main__":
    known = [*MINILM_FORMS, *TORCH_MODELS]
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(known):
        sys.exit(f"{__doc__}Names: {', '.join(known)}")
    for name in sys.argv[2:] or known:
        folder = Path(sys.argv[1]) / name
        folder.mkdir(parents=True, exist_ok=True)
        if name in MINILM_FORMS:
            minilm(folder, MINILM_FORMS[name])
        else:
            import torch_models

            torch_models.make(name, folder)
