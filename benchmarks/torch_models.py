"""The models of make_models.py that PyTorch exports."""

import numpy as np
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5000, 128)
        self.lstm = nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(512, 32)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0]).log_softmax(-1)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(block(*sizes) for sizes in ((3, 16), (16, 32), (32, 64)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(size, size // 2, 2, 2) for size in (64, 32))
        self.merge = nn.ModuleList(block(size, size // 2) for size in (64, 32))
        self.head = nn.Conv2d(16, 4, 1)

    def forward(self, x):
        skips = []
        for index, down in enumerate(self.down):
            x = down(nn.functional.max_pool2d(x, 2) if index else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        logits = nn.functional.interpolate(self.head(x), scale_factor=2, mode="bilinear")
        return logits, logits.argmax(1)


def block(inputs, outputs):
    layers = [
        (nn.Conv2d(size, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()) for size in (inputs, outputs)
    ]
    return nn.Sequential(*layers[0], *layers[1])


def export(network, example, folder):
    if network.training and example.is_floating_point():
        with torch.no_grad():
            for _ in range(30):  # Settles the batch-norm statistics, so activations stay in range.
                network(torch.randn(4, 3, 64, 64))
    torch.onnx.export(
        network.eval(), (example,), folder / "model.onnx", input_names=["x"], opset_version=17, dynamo=False
    )
    np.savez(folder / "inputs.npz", x=example.numpy())


def mobilenet(folder):
    network = torchvision.models.mobilenet_v3_small()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.2
    export(network, torch.randn(1, 3, 224, 224), folder)


def pretrained(name, example, folder, part=lambda network: network):
    from transformers import AutoModel

    network = part(AutoModel.from_pretrained(name)).eval()
    torch.onnx.export(
        network,
        (example,),
        folder / "model.onnx",
        input_names=["x"],
        opset_version=18,
        dynamo=True,
        external_data=False,
    )
    np.savez(folder / "inputs.npz", x=example.numpy())


def lstm(folder):
    export(Tagger(), torch.randint(5000, (2, 48)), folder)


def unet(folder):
    export(UNet(), torch.randn(1, 3, 96, 96), folder)


def dinov2(folder):
    pretrained("facebook/dinov2-small", torch.randn(1, 3, 112, 112), folder)


def whisper(folder):
    pretrained("openai/whisper-tiny", 0.3 * torch.randn(1, 80, 3000), folder, lambda network: network.encoder)


def resnet18(folder):
    network = torchvision.models.resnet18()
    network.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    # Noise at several scales is closer to a photograph than white noise is.
    layers = [torch.randn(1, 3, size, size) for size in (4, 14, 56, 224)]
    image = sum(nn.functional.interpolate(layer, 224, mode="bilinear") for layer in layers) / 2
    export(network.eval(), image, folder)


def make(name, folder):
    torch.manual_seed(0)
    globals()[name](folder)
