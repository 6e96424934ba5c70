import gc
import os

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import isobit

BACKENDS = ["cpu", "reference", "wgpu"]


class Block(nn.Module):
    """ResNet's basic block, with a stride."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut = nn.Sequential(
            nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)
        )

    def forward(self, x):
        y = self.main(x)
        y += self.shortcut(x)
        return torch.relu(y)


def resnet():
    torch.manual_seed(0)
    stem = [
        nn.Conv2d(3, 8, 7, 2, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
    ]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(32, 10)]
    module = nn.Sequential(*stem, Block(8, 16), Block(16, 32), *head)
    # This gives the batch norms statistics of their own.
    module(torch.randn(4, 3, 32, 32))
    return module


def as_bytes(tensor):
    return tensor.numpy().tobytes()


def test_a_cnn_matches_pytorch_with_equal_bytes_on_each_backend():
    module = resnet().eval()
    x = torch.randn(2, 3, 32, 32)
    results = [
        isobit.from_torch(module, (x,), backend=backend)(x) for backend in BACKENDS
    ]
    torch.testing.assert_close(results[0], module(x), rtol=1e-5, atol=1e-6)
    assert len(set(map(as_bytes, results))) == 1


def test_an_encoder_matches_pytorch_at_other_sizes_with_equal_bytes_on_each_backend():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=99,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
    )
    module = transformers.BertModel(config).eval()
    ids = torch.randint(99, (3, 11))
    mask = (torch.arange(11) < torch.tensor([[11], [6], [9]])).long()
    axes = {0: Dim.AUTO, 1: Dim.AUTO}
    example = {"input_ids": ids[:2, :8].clone(), "attention_mask": mask[:2, :8].clone()}
    found = set()
    for backend in BACKENDS:
        model = isobit.from_torch(
            module,
            (),
            example,
            backend=backend,
            dynamic_shapes=dict.fromkeys(example, axes),
        )
        output = model(attention_mask=mask, input_ids=ids)
        found.add(as_bytes(output.last_hidden_state) + as_bytes(output.pooler_output))
    alone = model(input_ids=ids[:1], attention_mask=mask[:1]).last_hidden_state
    assert torch.equal(alone[0], output.last_hidden_state[0])
    expected = module(ids, mask)
    assert type(output) is type(expected) and len(found) == 1
    torch.testing.assert_close(
        output.last_hidden_state, expected.last_hidden_state, rtol=1e-5, atol=1e-5
    )


class Branches(nn.Module):
    def forward(self, x, absent, factor):
        y = x * factor if x.shape[0] < 5 else x
        return {"y": y, "none": absent, "more": (y.argmax(-1), x.shape[0])}


def test_what_the_export_assumed_is_checked():
    x = torch.randn(9, 2)
    model = isobit.from_torch(
        Branches(), (x[:3], None, 3), dynamic_shapes=({0: Dim.AUTO}, None, None)
    )
    torch.testing.assert_close(model(x[:4], None, 3), Branches()(x[:4], None, 3))
    with pytest.raises(isobit.InvalidError, match="dynamic_shapes"):
        model(x, None, 3)
    with pytest.raises(isobit.InvalidError, match="was 3"):
        model(x[:4], None, 2)
    with pytest.raises(TypeError, match="3 positional"):
        model(x[:4])


class Difference(nn.Module):
    def forward(self, a, b):
        return a - b if a.shape[0] > 1 else a + b


def test_a_tensor_given_twice_is_two_inputs_and_a_branch_on_size_one_is_refused():
    x = torch.ones(3, 2)
    model = isobit.from_torch(
        Difference(), (x, x), dynamic_shapes=({0: Dim.AUTO}, {0: Dim.AUTO})
    )
    assert torch.equal(model(5 * x, 2 * x), 3 * x)
    with pytest.raises(isobit.InvalidError, match="size 0 or 1"):
        model(x[:1], x[:1])


def test_training_mode_is_refused_with_the_remedy():
    x = torch.randn(2, 3, 32, 32)
    for module in (resnet(), nn.Sequential(nn.Linear(32, 2), nn.Dropout())):
        with pytest.raises(isobit.UnsupportedError) as caught:
            isobit.from_torch(module, (x,))
        assert "eval()" in str(caught.value)


def test_the_weights_are_a_snapshot_whose_file_is_kept_only_on_request(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    module = nn.Linear(4, 2).bfloat16()
    x = torch.randn(3, 4).bfloat16()
    model = isobit.from_torch(module, x)
    isobit.from_torch(module, x, path=tmp_path / "kept.onnx")
    before = model(x)
    nn.init.zeros_(module.weight)
    assert before.dtype == torch.bfloat16 and torch.equal(model(x), before)
    del model
    gc.collect()
    assert [
        name for name in os.listdir(tmp_path) if "isobit" in name or "kept" in name
    ] == ["kept.onnx"]


def test_a_kept_file_has_no_source_and_replaces_nothing_by_accident(tiny, tmp_path):
    x, file = torch.randn(3, 4), tmp_path / "kept.onnx"
    module = nn.Linear(4, 2)
    first = isobit.from_torch(module, x, path=file)
    kept = file.read_bytes()
    assert b".py" not in kept

    with pytest.raises(isobit.UnsupportedError):
        isobit.from_torch(nn.Sequential(module, nn.Dropout()), x, path=file)
    assert file.read_bytes() == kept
    isobit.from_torch(nn.Linear(4, 2), x, path=file)
    assert file.read_bytes() != kept
    torch.testing.assert_close(first(x), module(x))

    isobit.Trainer(tiny).save_checkpoint(tmp_path / "run")
    with pytest.raises(isobit.FileError, match="is a checkpoint"):
        isobit.from_torch(module, x, path=tmp_path / "run")
    assert sorted(os.listdir(tmp_path)) == ["kept.onnx", "run"]


class Lookup(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.table = nn.Parameter(torch.randn(5, 2))

    def forward(self, ids):
        return self.function(self.table, ids)


@pytest.mark.parametrize(
    "function",
    [
        lambda table, ids: nn.functional.embedding(ids, table, padding_idx=0),
        lambda table, ids: table.gather(0, ids[:, None]),
        lambda table, ids: table.index_select(0, ids),
        lambda table, ids: table.scatter(0, ids[:, None], 1.0),
        lambda table, ids: table.clone().scatter_add_(0, ids[:, None], table[:3, :1]),
        lambda table, ids: table.index_add(0, ids, table[:3]),
        lambda table, ids: table.index_copy(0, ids, table[:3]),
        lambda table, ids: nn.functional.one_hot(ids, 5),
        lambda table, ids: nn.functional.nll_loss(
            table.T[[0, 1, 0]], ids, reduction="none"
        ),
    ],
)
def test_a_negative_index_that_pytorch_refuses_is_refused(function):
    module, ids = Lookup(function), torch.tensor([4, 0, 2])
    model = isobit.from_torch(module, ids)
    assert torch.equal(model(ids), module(ids))
    with pytest.raises(isobit.InvalidError, match="index"):
        model(ids - 1)


def test_a_loss_skips_its_ignored_target_and_refuses_other_negative_ones():
    module = Lookup(nn.functional.cross_entropy)
    targets = torch.tensor([1, -100, 0, 1, -100])
    model = isobit.from_torch(module, targets)
    torch.testing.assert_close(model(targets), module(targets))
    with pytest.raises(isobit.InvalidError, match="index"):
        model(targets.clamp(min=-1))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        (
            "label_smoothing",
            lambda x, ids: nn.functional.cross_entropy(x, ids, label_smoothing=0.1),
        ),
        (
            "divisor_override",
            lambda x, _: nn.functional.avg_pool2d(x[None], 2, divisor_override=1),
        ),
        ("mean", lambda x, ids: x.scatter_reduce(0, ids[:, None], x[:, :1], "mean")),
        (
            "scale_factor",
            lambda x, _: nn.functional.interpolate(
                x[None, None], scale_factor=0.5, mode="bilinear", antialias=True
            ),
        ),
        ("hamming_window", lambda x, _: x * torch.hamming_window(2)),
        ("complex", lambda x, _: torch.view_as_complex(x)),
    ],
)
def test_a_call_that_the_exporter_would_change_is_refused_by_name(name, function):
    with pytest.raises(isobit.UnsupportedError, match=name):
        isobit.from_torch(Lookup(function).eval(), torch.tensor([1, 0, 0, 1, 1]))


def test_a_norm_of_every_axis_keeps_them():
    module = Lookup(
        lambda x, _: (x.norm(keepdim=True), torch.linalg.norm(x[0], 3, keepdim=True))
    )
    ids = torch.tensor([0])
    torch.testing.assert_close(isobit.from_torch(module, ids)(ids), module(ids))
