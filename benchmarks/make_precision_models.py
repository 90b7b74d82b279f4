"""Write the trained models of benchmarks/precision.py, other than T5, each with samples and held-out samples.

Needs what make_models.py does, and scikit-image, scikit-learn and matplotlib, whose photographs are the images.
Usage: python benchmarks/make_precision_models.py FOLDER [NAME...]
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import torch
import torch_models

TEXT = """The bridge was closed for repairs all winter, so the farmers took their wheat to market by the ferry, which
ran twice a day when the river allowed it. Heavy rain delayed the harvest, and the price of bread rose by a tenth.
A lighthouse keeper on the north coast collected maps of places that he had never seen. Which planet is closest to the
sun? Mercury is, although Venus is hotter. Please leave the keys on the kitchen table when you go. The council voted to
widen the road, but residents fear more traffic and noise. She walked to the station, bought a ticket, and waited for a
train that was forty minutes late. The soup was cold and the bread was stale, yet every table was taken by eight. In
1969 two men walked on the moon while a third stayed in orbit. A sorted list can be searched in logarithmic time, by
halving the range at each step. My neighbour grows tomatoes on her balcony, and gives most of them away. The committee
will meet again in March to decide whether the old library should be sold or restored. Snow fell through the night, and
by morning no one could tell where the fields ended and the lake began. He tuned the violin twice before the concert,
then played the whole sonata from memory. Prices fell sharply on Monday after the bank said that it would raise rates.
Wash the rice, add twice as much water, and simmer it for twelve minutes with the lid on. The dog had learned to open
the gate, so they tied it shut with a length of blue rope."""
PHOTOGRAPHS = [
    "astronaut",
    "chelsea",
    "coffee",
    "rocket",
    "immunohistochemistry",
    "hubble_deep_field",
    "retina",
    "logo",
]


def save(folder, samples):
    """The second half is held out."""
    for index, arrays in enumerate(samples):
        np.savez(folder / f"{'sample' if index < len(samples) // 2 else 'heldout'}-{index}.npz", **arrays)


def token_rows(name, length):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(name)(TEXT.replace("\n", " "), add_special_tokens=False)["input_ids"]
    return np.array(ids[: 8 * length]).reshape(8, 1, length)


def decoder_inputs(name, length):
    """The embedding's rows in use, samples that index only those rows, and a causal mask."""
    rows, ids = np.unique(tokens := token_rows(name, length), return_inverse=True)
    samples = [{"input_ids": row} for row in ids.reshape(tokens.shape)]
    return rows, samples, torch.full((1, 1, length, length), -1e4).triu(1)


def images(size):
    from skimage import data, transform

    for name in PHOTOGRAPHS:
        image = transform.resize(getattr(data, name)()[..., :3], (size, size))
        image = (image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield {"x": image.transpose(2, 0, 1)[None].astype(np.float32)}


def export(network, samples, folder, opset, **options):
    ((name, example),) = samples[0].items()
    path = folder / "model.onnx"
    torch.onnx.export(
        network.eval(), torch.tensor(example), path, input_names=[name], opset_version=opset, dynamo=False, **options
    )
    save(folder, samples)


def gpt2(folder):
    """float.onnx is of an opset that spells out each layer norm. ONNX Runtime's converter makes model.onnx of it.

    The embedding keeps only the rows in use.
    """
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from transformers import AutoModel

    name = "distilbert/distilgpt2"
    rows, samples, mask = decoder_inputs(name, 32)

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModel.from_pretrained(name, attn_implementation="eager")
            self.words = torch.nn.Embedding.from_pretrained(self.model.wte.weight[rows])
            self.register_buffer("positions", self.model.wpe.weight[:32].detach().clone())
            self.register_buffer("mask", mask)

        def forward(self, input_ids):
            hidden = self.words(input_ids) + self.positions
            for block in self.model.h:
                hidden = block(hidden, attention_mask=self.mask)
            return self.model.ln_f(hidden)

    export(Decoder(), samples, folder, 14)
    original = (folder / "model.onnx").replace(folder / "float.onnx")
    onnx.save(convert_float_to_float16(onnx.load(original), keep_io_types=True), folder / "model.onnx")


def llama(folder):
    """SmolLM2 in fp32. The squares in its RMS norms overflow fp16. The embedding keeps only the rows in use."""
    from transformers import AutoModel

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows, samples, mask = decoder_inputs(name, 32)

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModel.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
            self.words = torch.nn.Embedding.from_pretrained(self.model.embed_tokens.weight[rows])
            self.rotation = self.model.rotary_emb(self.words.weight, torch.arange(32)[None])
            self.register_buffer("mask", mask)

        def forward(self, input_ids):
            hidden = self.words(input_ids)
            for layer in self.model.layers:
                hidden = layer(hidden, attention_mask=self.mask, position_embeddings=self.rotation)
            return self.model.norm(hidden)

    export(Decoder(), samples, folder, 17)


def dinov2(folder):
    torch_models.make("dinov2", folder)
    (folder / "inputs.npz").unlink()
    save(folder, list(images(112)))


def minilm_int8(folder):
    """Quantised with ONNX Runtime's tool, in the symmetric form that TensorRT takes. float.onnx is the original."""
    import shutil

    from huggingface_hub import hf_hub_download
    from onnxruntime import quantization

    name = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(hf_hub_download(name, "onnx/model.onnx"), folder / "float.onnx")
    rows = np.pad(token_rows(name, 30), ((0, 0), (0, 0), (1, 1)))
    rows[:, 0, 0], rows[:, 0, -1] = 101, 102
    samples = [{"input_ids": row, "attention_mask": row * 0 + 1, "token_type_ids": row * 0} for row in rows]
    save(folder, samples)

    class Reader(quantization.CalibrationDataReader):
        left = iter(samples[:4])

        def get_next(self):
            return next(self.left, None)

    options = {"ActivationSymmetric": True, "QuantizeBias": False, "OpTypesToExcludeOutputQuantization": ["MatMul"]}
    paths = folder / "float.onnx", folder / "model.onnx"
    quantization.quantize_static(*paths, Reader(), op_types_to_quantize=["MatMul"], extra_options=options)


def export_with_crops(network, count, size, folder, **options):
    """The samples and held-out samples are crops of five photographs. The `other` ones are of four more."""
    from matplotlib.cbook import get_sample_data
    from skimage import color, data, io
    from sklearn.datasets import load_sample_images

    given = [data.astronaut(), data.chelsea(), data.coffee(), data.stereo_motorcycle()[0]]
    export(network, list(crops([*given, color.gray2rgb(data.camera())], 2 * count, size)), folder, 17, **options)
    others = [io.imread(get_sample_data("grace_hopper.jpg", False)), *load_sample_images().images, data.rocket()]
    for index, feeds in enumerate(crops(others, count, size)):
        np.savez(folder / f"other-{index}.npz", **feeds)


def crops(photographs, count, size):
    """Seeded square crops, each at least 60% of the shorter side."""
    from skimage import transform

    random = np.random.default_rng(0)
    for index in range(count):
        image = photographs[index % len(photographs)]
        side = int(min(image.shape[:2]) * random.uniform(0.6, 1))
        top, left = (random.integers(0, length - side + 1) for length in image.shape[:2])
        image = transform.resize(image[top : top + side, left : left + side], (size, size))[
            :, :: random.choice([1, -1])
        ]
        image = (image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield {"x": image.transpose(2, 0, 1)[None].astype(np.float32)}


def resnet18(folder):
    import timm

    export_with_crops(timm.create_model("resnet18.a1_in1k", pretrained=True), 100, 224, folder)


def detr(folder):
    """At 320 pixels, so that a CPU can search it."""
    from transformers import DetrForObjectDetection

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50", attn_implementation="eager")

        def forward(self, x):
            found = self.model(x)
            return found.logits, found.pred_boxes

    export_with_crops(Detector(), 20, 320, folder, output_names=["logits", "pred_boxes"])


MAKERS = {maker.__name__: maker for maker in (gpt2, llama, dinov2, minilm_int8, resnet18, detr)}

if __name__ == "__main__":
    for model in sys.argv[2:] or MAKERS:
        target = Path(sys.argv[1]) / model
        target.mkdir(parents=True, exist_ok=True)
        MAKERS[model](target)
