"""`check_export` with PyTorch itself, which is optional."""

import pytest

from bisect_trt import InputError, check_export

torch = pytest.importorskip("torch", reason="needs the torch extra")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")


class Frozen(nn.Module):
    def forward(self, x):
        return x / float(x.abs().max())


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.high, self.low = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.high(x) if x.mean() > 0 else self.low(x)


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.norm, self.act = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True)
        self.blocks, self.head = nn.ModuleList([nn.Tanh(), middle]), nn.Linear(8, 3)

    def forward(self, x, unused=None):
        for block in self.blocks:
            x = block(x)
        return {"logits": self.head(self.act(self.norm(self.first(self.act(x)))))}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def example():
    return torch.rand(4, 8, generator=torch.Generator().manual_seed(1)) + 0.1


@pytest.mark.parametrize("middle", [Frozen, Branch])
def test_what_tracing_froze_is_named(tmp_path, middle):
    net, x, path = Net(middle()).eval(), example(), tmp_path / "net.onnx"
    torch.onnx.export(net, (x,), path, dynamo=False)
    same = check_export(net, x, path, tmp_path / "same")
    assert (same.verdict, "depends on the data in `blocks.1`" in same.caveats[0]) == ("agree", True)
    report = check_export(net, (0.2 - x / 2, torch.ones(2)), path, tmp_path / "other")
    assert [finding.cause.module for finding in report.findings] == ["blocks.1"]


def test_its_own_export_is_tried_on_other_values(tmp_path):
    report = check_export(Net(Branch()), {"x": example()}, output=tmp_path / "out")
    assert report.findings[0].cause.module == "blocks.1" and (tmp_path / "out/model.onnx").exists()


def test_a_branch_that_no_scale_flips_is_tried_on_shuffled_values(tmp_path):
    class Order(nn.Module):
        def forward(self, x):
            return x.sin() if x[0].abs().sum() > x[1].abs().sum() else x.cos()

    report = check_export(Net(Order()), example(), output=tmp_path / "out")
    assert [finding.cause.module for finding in report.findings] == ["blocks.1"]


def test_a_traced_branch_that_never_flips_is_no_agreement(tmp_path):
    class Guard(nn.Module):
        def forward(self, x):
            return x.sin() if x.max() > 5 else x.cos()

    report = check_export(Net(Guard()), example(), output=tmp_path / "out")
    assert (report.verdict, "depends on the data in `blocks.1`" in report.summary) == ("inconclusive", True)


def test_a_value_made_from_weights_or_shapes_is_no_caveat(tmp_path):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * float(self.bias.sum()) * (2 if x.shape[0] > 1 else 3)

    report = check_export(Net(Scaled(8, 8)), example(), output=tmp_path / "out")
    assert (report.verdict, report.caveats) == ("agree", [])


def test_a_sound_module_agrees_and_is_left_as_it_was(tmp_path):
    net = Net(nn.GELU())
    assert check_export(net, example(), output=tmp_path / "out").verdict == "agree"
    assert net.norm.training and not net.norm.num_batches_tracked and not net.head._forward_hooks


def test_what_cannot_run_is_refused(tmp_path):
    with pytest.raises(InputError, match="fails on these arguments"):
        check_export(Net(nn.GELU()), torch.ones(3), output=tmp_path / "out")
    with pytest.raises(InputError, match="not function"):
        check_export(example, (), output=tmp_path / "out")
