import numpy as np
import pytest
import torch
import torch.nn.functional as F
from isobit.conformance import assert_passes, check

import isobit
from isobit import ops


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def layer_norm(x, weight, bias, eps):
    centred = x - x.mean(-1, keepdims=True)
    return (
        centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + eps) * weight
        + bias
    )


def attention(q, k, v, mask, scale):
    return softmax(np.where(mask, q @ k.swapaxes(-1, -2) * scale, -np.inf)) @ v


def torch_layer_norm(x, weight, bias, eps):
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def torch_causal_attention(q, k, v, is_causal):
    return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


HONEST = [
    (np.matmul, "matmul", None),
    (softmax, "softmax", None),
    (layer_norm, "layer_norm", None),
    (attention, "attention", None),
    (torch.matmul, "matmul", None),
    (torch.softmax, "softmax", None),
    (torch_layer_norm, "layer_norm", "cpu"),
    (F.scaled_dot_product_attention, "attention", None),
    (torch_causal_attention, "attention", "cpu"),
]


@pytest.mark.parametrize(("fn", "op", "device"), HONEST)
def test_numpy_and_pytorch_are_bounded_and_not_exact(fn, op, device):
    assert (
        assert_passes(fn, op, grade="bounded", device=device, level="sample").cases > 40
    )
    assert check(fn, op, device=device).failure.check == "bits"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize(("fn", "op", "device"), HONEST)
def test_they_are_bounded_on_every_case(fn, op, device, seed):
    assert_passes(fn, op, grade="bounded", device=device, seed=seed)


@pytest.mark.parametrize(
    "op", ["matmul", "softmax", "layer_norm", "attention", "top_k", "conv"]
)
@pytest.mark.parametrize("grade", ["exact", "invariant"])
def test_our_own_ops_pass(op, grade):
    report = assert_passes(getattr(ops, op), op, grade=grade, level="sample")
    assert report.declined == [] and str(report).startswith(f"PASSED {op} as {op}")


def test_pytorchs_matmul_depends_on_the_batch():
    failure = check(torch.matmul, "matmul", grade="invariant").failure
    assert failure.check == "batch"
    a, b = failure.args
    assert not torch.equal(a[-1:] @ b, (a @ b)[-1:])
    assert not check(torch.matmul, "matmul", grade="invariant", case=failure.case)
    assert not check(
        torch.matmul, "matmul", grade="invariant", shapes=[(64, 1024), (1024, 256)]
    )


def test_ones_own_shapes_are_checked_with_and_without_hidden_keys():
    shapes = [(1, 4, 40, 16), (1, 2, 40, 16), (1, 2, 40, 16)]
    assert check(attention, "attention", grade="bounded", shapes=shapes).cases > 14
    report = check(sees_one_key_too_many, "attention", grade="bounded", shapes=shapes)
    assert report.failure.args[0].shape == shapes[0]


def test_invariance_needs_none_of_our_bits():
    def row_by_row(a, b):
        if a.ndim != 2 or b.ndim != 2:
            raise NotImplementedError("only matrices")
        return np.stack([np.ascontiguousarray(row) @ b for row in a])

    report = assert_passes(row_by_row, "matmul", grade="invariant", level="sample")
    assert "only matrices" in report.declined[0]
    assert not check(row_by_row, "matmul")


def drops_the_tail_of_k(a, b):
    if a.shape[-1] > 64 and b.ndim == 2:
        return a[..., : a.shape[-1] // 4 * 4] @ b[: a.shape[-1] // 4 * 4]
    return a @ b


def ignores_strides(a, b):
    return a @ b.ravel("K").reshape(b.shape)


def rounds_to_tf32(a, b):
    return (a.view(np.int32) & ~0x1FFF).view(np.float32) @ b


def keeps_its_first_weights(a, b, kept={}):  # noqa: B006
    return a @ kept.setdefault(b.shape, b.copy())


def does_not_subtract_the_maximum(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def works_in_place(x):
    x -= x.max(-1, keepdims=True)
    return softmax(x)


def reads_past_its_input(x):
    longer = np.lib.stride_tricks.as_strided(x.ravel(), (x.size + 1,))
    return softmax(x) + 0 * longer[-1]


def writes_past_its_input(x):
    np.lib.stride_tricks.as_strided(x.ravel(), (x.size + 1,))[-1] = 0
    return softmax(x)


def has_one_pass_variance(x, weight, bias, eps):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / np.sqrt(
        (x * x).mean(-1, keepdims=True) - mean * mean + eps
    ) * weight + bias


def has_unbiased_variance(x, weight, bias, eps):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / np.sqrt(
        x.var(-1, keepdims=True) * (x.shape[-1] / max(x.shape[-1] - 1, 1)) + eps
    ) * weight + bias


def adds_eps_after_the_root(x, weight, bias, eps):
    return (x - x.mean(-1, keepdims=True)) / (
        x.std(-1, keepdims=True) + eps
    ) * weight + bias


def sees_one_key_too_many(q, k, v, mask, scale):
    return attention(q, k, v, mask | np.roll(mask, 1, -1), scale)


def tiles_grouped_heads(q, k, v, mask, scale, enable_gqa):
    if enable_gqa:
        k, v = (np.concatenate([x] * (q.shape[-3] // x.shape[-3]), -3) for x in (k, v))
    return attention(q, k, v, mask, scale)


def clears_its_mask(q, k, v, mask, scale):
    result = attention(q, k, v, mask, scale)
    mask[...] = False
    return result


def has_no_causal_path(q, k, v, scale, mask=None, is_causal=False):
    return attention(q, k, v, True if mask is None else mask, scale)


def forgets_the_scale(q, k, v):
    return softmax(q @ k.swapaxes(-1, -2)) @ v


@pytest.mark.parametrize(
    ("fn", "op", "which"),
    [
        (drops_the_tail_of_k, "matmul", "bound"),
        (ignores_strides, "matmul", "bound"),
        (rounds_to_tf32, "matmul", "bound"),
        (keeps_its_first_weights, "matmul", "bound"),
        (does_not_subtract_the_maximum, "softmax", "bound"),
        (works_in_place, "softmax", "running"),
        (reads_past_its_input, "softmax", "bound"),
        (writes_past_its_input, "softmax", "running"),
        (has_one_pass_variance, "layer_norm", "bound"),
        (has_unbiased_variance, "layer_norm", "bound"),
        (adds_eps_after_the_root, "layer_norm", "bound"),
        (sees_one_key_too_many, "attention", "bound"),
        (tiles_grouped_heads, "attention", "bound"),
        (forgets_the_scale, "attention", "bound"),
        (lambda x: softmax(x).astype(np.float64), "softmax", "output"),
        (lambda x: softmax(x).ravel(), "softmax", "output"),
        (clears_its_mask, "attention", "running"),
        (has_no_causal_path, "attention", "bound"),
        (lambda x: x[..., :128].mean(-1), "mean", "bound"),
        (lambda x: None, "softmax", "output"),
    ],
)
def test_a_planted_fault_is_caught(fn, op, which):
    report = check(fn, op, grade="bounded")
    assert not report.passed and report.failure.check == which, report


def test_a_failure_shrinks_to_where_the_fault_starts():
    failure = check(drops_the_tail_of_k, "matmul", grade="bounded").failure
    assert [x.shape for x in failure.args] == [(1, 65), (65, 1)]
    np.testing.assert_allclose(failure.expected[0], np.matmul(*failure.args), 1e-4)


def test_a_narrow_kernel_is_held_to_its_own_precision():
    options = {"grade": "bounded", "level": "sample", "finite": True}
    assert_passes(rounds_to_tf32, "matmul", precision="tf32,f32,f32,flush", **options)
    options |= {"dtype": torch.bfloat16, "attributes": {"axis": -1}}
    assert_passes(torch.softmax, "softmax", **options)
    assert not check(torch.softmax, "softmax", precision="f32", **options)


def test_attention_may_round_its_weights_to_its_narrow_type():
    options = {"grade": "bounded", "level": "sample", "finite": True, "device": "cpu"}
    for dtype in (torch.bfloat16, torch.float16):
        assert_passes(
            F.scaled_dot_product_attention, "attention", dtype=dtype, **options
        )
        assert not check(
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v) * 1.03,
            "attention",
            dtype=dtype,
            **options,
        )


def test_a_failure_says_which_precision_would_pass():
    def flushes(x):
        y = softmax(x)
        return np.where(y < np.finfo(np.float32).tiny, 0, y)

    assert "precision='f32,flush'" in str(check(flushes, "softmax", grade="bounded"))


def test_a_bound_that_allows_anything_is_no_pass():
    options = {"grade": "bounded", "precision": "bf16", "shapes": [(4, 32000)]}
    assert not check(np.zeros_like, "softmax", **options)


def test_invariance_covers_every_row():
    for row in (0, 5, 20, 63):

        def spoils_one_row(x, row=row):
            y = softmax(x)
            y[row : row + 1] *= 1 + (len(x) == 64)
            return y

        assert not check(spoils_one_row, "softmax", grade="invariant", shapes=[(64, 9)])


def test_attributes_arrive_as_numbers_and_flags():
    options = {"grade": "bounded", "level": "sample"}
    assert_passes(layer_norm, "layer_norm", attributes={"eps": 1e-6}, **options)
    assert_passes(np.matmul, "matmul", attributes={"transpose_b": False}, **options)
    assert_passes(np.sum, "sum", attributes={"axis": 0}, **options)


def test_an_attribute_is_fixed_or_reported_as_untried():
    def fixed(x, weight, bias):
        return layer_norm(x, weight, bias, 1e-2)

    assert not check(fixed, "layer_norm", grade="bounded")
    report = assert_passes(
        fixed, "layer_norm", grade="bounded", level="sample", attributes={"eps": 1e-2}
    )
    assert "not varied: eps=0.01" in str(report)


def test_nothing_checked_is_no_pass():
    def declines(x):
        raise NotImplementedError

    report = check(declines, "softmax", level="sample")
    assert (
        not report and report.failure is None and "nothing was checked" in str(report)
    )


def test_an_exception_is_the_cause_and_ctrl_c_is_no_fault():
    with pytest.raises(AssertionError, match='device="cpu"') as caught:
        assert_passes(lambda x: torch.softmax(x, -1), "softmax")
    assert isinstance(caught.value.__cause__, TypeError)

    def interrupted(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check(interrupted, "softmax")


@pytest.mark.parametrize(
    ("op", "options", "words"),
    [
        ("sotfmax", {}, "sotfmax"),
        ("softmax", {"grade": "close"}, "close"),
        ("softmax", {"precision": "f32"}, "bounded"),
        ("softmax", {"grade": "bounded", "precision": "f8"}, "precision"),
        ("softmax", {"attributes": {"eps": 1}}, "eps"),
        ("softmax", {"case": "softmax/none"}, "no case"),
        ("matmul", {"shapes": [(2, 3), (4, 5)]}, "matmul"),
    ],
)
def test_a_wrong_option_is_refused(op, options, words):
    with pytest.raises(isobit.Error, match=words):
        check(softmax, op, **options)
