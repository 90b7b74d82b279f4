"""Plans on real TensorRT."""

import pytest
from test_gpu import PYTHON, needs_tensorrt  # noqa: F401
from test_precision import kept, sentences, transformer
from test_precision_int8 import images, network
from test_precision_quantized import ACTIVATIONS, quantized

from bisect_trt import Options, precision

pytestmark = pytest.mark.gpu


def test_islands_hold(saved, tmp_path):
    report = precision(
        saved(transformer(1)), sentences(2), tmp_path / "out", Options(backend="tensorrt", python=PYTHON)
    )
    assert (list(kept(report)), report.workaround.checked) == (["square1", "mean1", "root1"], "run")
    ran = [item for item in report.precision.measurements if item.source == "run"]
    assert [item.name for item in ran] == ["fp32", "plain fp16", "the plan"]
    assert all(item.engine_bytes and item.latency_ms for item in ran)


def test_a_harmful_quantiser_goes(saved, tmp_path):
    options = Options(backend="tensorrt", python=PYTHON, accuracy=["l2=0.06"])
    report = precision(saved(quantized({4: 0.004}, opset=17)[0]), ACTIVATIONS, tmp_path / "out", options)
    assert (kept(report), report.workaround.checked) == ({"q4": "clipping"}, "run"), report.summary


@pytest.mark.parametrize("fp16", [False, True])
def test_a_float_model_goes_to_int8(saved, tmp_path, fp16):
    options = Options(backend="tensorrt", python=PYTHON, accuracy=["l2=0.15"], int8=True, fp16=fp16)
    report = precision(saved(network(spike=300)), images(16), tmp_path / "out", options)
    assert (list(kept(report)), report.workaround.checked) == (["narrow"], "run"), report.precision.explanation
    assert {"fp32", "plain fp16", "the plan"} <= {
        item.name for item in report.precision.measurements if item.latency_ms
    }
