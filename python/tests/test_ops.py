import inspect

import ml_dtypes
import numpy as np
import pytest
import torch

import isobit
from isobit import _native, ops

X = np.random.default_rng(0).standard_normal((4, 6)).astype(np.float32)
# Models and the compiler make these, or they keep state. `apply` reaches them.
WITHOUT_FUNCTION = """adamw add_products alignment chain conv_chain copy l1_rate linear_chain linear_int8 linear_transpose linears
matmul_chain moving_average paged_attention paged_rope_write paged_write quantile"""


def test_each_op_has_a_function_with_its_attributes_and_defaults():
    registered = _native.list_ops()
    assert {op for op in registered if not hasattr(ops, op)} == set(
        WITHOUT_FUNCTION.split()
    )
    for op in registered.keys() - set(WITHOUT_FUNCTION.split()):
        parameters = inspect.signature(getattr(ops, op)).parameters
        for name, _, default in (spec.partition("=") for spec in registered[op]):
            own = parameters[name].default
            if not default:
                assert own in (None, inspect.Parameter.empty), (op, name)
            elif isinstance(own, float):
                assert own == float(default), (op, name)
            else:
                assert str(own).lower() == default, (op, name)


def test_results_are_right_and_the_commands(python, tmp_path):
    np.testing.assert_allclose(ops.linear(X, X), X @ X.T, 1e-5, 1e-6)
    np.testing.assert_allclose(ops.sum(X, axis=(0, 1)), X.sum(), 1e-5)
    assert ops.max(X, axis=None) == X.max()
    assert np.array_equal(ops.take(X, [2, 0], axis=1), X[:, [2, 0]])
    assert np.array_equal(ops.concat([X, X], 1), np.hstack([X, X]))
    assert np.array_equal(
        ops.pad(X, (1, 2), value=7), np.pad(X, ((0, 0), (1, 2)), constant_values=7)
    )
    assert np.array_equal(ops.top_k(X, 2)[1], np.argsort(-X)[:, :2])
    assert np.array_equal(ops.select(X > 0, X, 0), np.maximum(X, 0))
    assert ops.add([1, 2], 3).tolist() == [4, 5]
    assert ops.cast(X, np.float16).dtype == np.float16
    assert ops.reshape(X[:1, :1], ()).shape == ()

    np.save(tmp_path / "x.npy", X)
    python(
        "-m", "isobit", "op", "softmax", tmp_path / "x.npy", "-o", tmp_path / "y.npy"
    )
    assert ops.softmax(X).tobytes() == np.load(tmp_path / "y.npy").tobytes()
    assert (
        ops.apply("softmax", X, backend="reference").tobytes()
        == ops.softmax(X).tobytes()
    )


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 3, 1)[:, ::3],
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.astype(np.float64 if x.dtype.kind == "f" else np.uint8),
        lambda x: np.broadcast_to(x, (2, *x.shape))[1],
        unaligned,
        np.ndarray.tolist,
        OnlyDlpack,
        lambda x: torch.from_numpy(x.T.copy()).T,
    ],
)
def test_no_layout_changes_a_value(layout, classifier):
    for x in (X, np.arange(24).reshape(4, 6)):
        assert np.array_equal(ops.neg(layout(x)), -x)
    session = isobit.InferenceSession(classifier)
    x = X[:, :3].copy()
    assert np.array_equal(
        session.run(None, {"x": layout(x)})[0], session.run(None, {"x": x})[0]
    )


def test_tensors_give_tensors_and_bfloat16_is_kept():
    tensor = torch.from_numpy(X)
    assert torch.equal(ops.exp(tensor), torch.from_numpy(ops.exp(X)))
    assert torch.equal(ops.cast(tensor, torch.bfloat16), tensor.bfloat16())
    assert torch.equal(ops.neg(tensor.bfloat16()), -tensor.bfloat16().float())
    assert np.array_equal(
        ops.neg(X.astype(ml_dtypes.bfloat16)), -tensor.bfloat16().float()
    )
    with pytest.raises(isobit.InvalidError, match="detach"):
        ops.exp(tensor.clone().requires_grad_())


@pytest.mark.parametrize(
    ("value", "error", "words"),
    [
        (np.array([0.1]), isobit.InvalidError, "float64"),
        ([1e300], isobit.InvalidError, "too large"),
        (np.array([2**31]), isobit.InvalidError, "32 bits"),
        (np.array([2**64 - 1], np.uint64), isobit.InvalidError, "32 bits"),
        (np.broadcast_to(np.float32(1), (2**20, 2**20)), isobit.InvalidError, "limit"),
        (np.array([1j]), TypeError, "complex"),
        (np.array([None]), TypeError, "object"),
        (np.ma.array([1.0], mask=True), TypeError, "masked"),
        ("1.0", TypeError, "str"),
        (None, TypeError, "NoneType"),
        ([[1.0], [1.0, 2.0]], ValueError, "shape"),
    ],
)
def test_what_would_change_or_is_no_array_is_refused(value, error, words):
    with pytest.raises(error, match=words):
        ops.neg(value)


def test_wrong_calls_are_refused():
    with pytest.raises(isobit.InvalidError, match=r"matmul.*\[4, 6\]"):
        ops.matmul(X, X)
    with pytest.raises(isobit.InvalidError, match="dim"):
        ops.apply("softmax", X, dim=0)
    with pytest.raises(TypeError, match="axis"):
        ops.softmax(X, axis=None)
    with pytest.raises(isobit.InvalidError) as caught:
        ops.gather(X, 4)
    assert caught.value.reason == "index_out_of_range"


def test_a_graphs_gradients_are_pytorchs_and_equal_on_both_backends():
    graph = isobit.Graph()
    w = graph.input("w", (6, 3))
    hidden = ops.tanh(X @ w) * 2 - 0.5
    loss = ops.cross_entropy(hidden, [0, 2, 1, 0])
    outputs = [loss, *graph.gradients(loss, [w])]
    weights = X.T[:, :3]
    ours = graph.compile(outputs)(w=weights)
    assert [x.tobytes() for x in graph.compile(outputs, "reference")(w=weights)] == [
        x.tobytes() for x in ours
    ]

    theirs = torch.tensor(weights, requires_grad=True)
    hidden = torch.tanh(torch.tensor(X) @ theirs) * 2 - 0.5
    torch.nn.functional.cross_entropy(hidden, torch.tensor([0, 2, 1, 0])).backward()
    np.testing.assert_allclose(ours[1], theirs.grad, 1e-4, 1e-6)


def test_a_program_never_reuses_an_input_or_mixes_graphs():
    graph = isobit.Graph()
    a, b = graph.input("a", [2]), graph.input("b", [2])
    program = graph.compile(a / b)
    assert program(a=[1, 3], b=[2, 4]).tolist() == [0.5, 0.75]
    for inputs in ({"a": [1, 3]}, {"a": [1, 3], "c": [2, 4]}, {"a": [1], "b": [2]}):
        with pytest.raises(isobit.InvalidError, match="input"):
            program(**inputs)
    with pytest.raises(isobit.InvalidError):
        a + isobit.Graph().input("a", [2])
    with pytest.raises(TypeError, match="select"):
        bool(a > 0)
