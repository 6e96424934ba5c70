import re
import unittest
import warnings

import isobit.onnx_backend
import numpy as np
import onnx.backend.test
import onnxruntime
import pytest
from onnx import helper

import isobit

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 3


def use(ort, source):
    """A program for onnxruntime."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.log_severity_level = 3
    assert "CPUExecutionProvider" in ort.get_available_providers()
    with pytest.warns(UserWarning, match="Tensorrt"):
        session = ort.InferenceSession(
            source, options, ["TensorrtExecutionProvider", "CPUExecutionProvider"]
        )
    groups = (
        session.get_inputs(),
        session.get_outputs(),
        session.get_overridable_initializers(),
    )
    meta = session.get_modelmeta()
    facts = [
        [[(own.name, own.type, own.shape[1:]) for own in group] for group in groups],
        session.get_inputs()[0].shape,
        {name: getattr(meta, name) for name in isobit.ModelMetadata.__annotations__},
        session.get_providers(),
    ]
    arrays = [
        *session.run(None, {"x": X}),
        *session.run(
            ["label", "y"], {"x": [[1, 2, 3]], "shift": np.float32([9, 0, 0, 0])}
        ),
        *session.run([], {"x": X[:0]}),
    ]
    return facts, arrays


@pytest.mark.parametrize(
    "source", [str, lambda path: path, lambda path: path.read_bytes()]
)
def test_changing_the_import_is_enough(classifier, source):
    facts, arrays = use(isobit, source(classifier))
    their_facts, their_arrays = use(onnxruntime, source(classifier))
    assert facts == their_facts
    for ours, theirs in zip(arrays, their_arrays, strict=True):
        assert (ours.dtype, ours.shape, ours.flags.writeable) == (
            theirs.dtype,
            theirs.shape,
            True,
        )
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6)


def test_a_run_has_a_receipt(classifier):
    outputs, receipt = isobit.InferenceSession(classifier).run_with_receipt({"x": X})
    assert outputs[1].tolist() == [0, 3]
    assert isobit.verify(receipt, "reference")


@pytest.mark.parametrize(
    ("names", "feed", "words"),
    [
        (None, {}, "not given.*`x`"),
        (None, {"x": X, "z": X}, "no input `z`"),
        (None, {"x": X.T}, r"shape \[3, 2\]"),
        (None, {"x": X.astype(int)}, "integer"),
        (None, {"x": X.astype(float) / 3}, "float64"),
        (["z"], {"x": X}, "no output 'z'"),
    ],
)
def test_a_wrong_feed_is_refused_by_name(classifier, names, feed, words):
    with pytest.raises(isobit.InvalidError, match=words):
        isobit.InferenceSession(classifier).run(names, feed)


def test_an_option_is_used_or_refused(classifier):
    assert "3 threads" in repr(
        isobit.InferenceSession(classifier, isobit.SessionOptions(3)).device
    )
    with pytest.raises(AttributeError, match="enable_profiling"):
        isobit.SessionOptions().enable_profiling = True
    with pytest.raises(isobit.UnsupportedError, match="arena"):
        isobit.InferenceSession(
            classifier, providers=[("CPUExecutionProvider", {"arena": 1})]
        )
    with pytest.raises(isobit.UnavailableError):
        isobit.InferenceSession(classifier, providers=["TensorrtExecutionProvider"])
    with pytest.raises(isobit.InvalidError):
        isobit.InferenceSession(classifier.read_bytes()[:-9])


def test_the_backend_runs_models_and_nodes(classifier):
    backend = isobit.onnx_backend
    outputs = backend.run_model(onnx.load(classifier), [X], backend="reference")
    assert outputs["label"].tolist() == outputs[1].tolist() == [0, 3]
    node = helper.make_node("Clip", ["x", "", "most"], ["y"])
    assert np.array_equal(
        backend.run_node(node, [X, np.float32(-1)]).y, np.minimum(X, -1)
    )
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")


def test_the_backend_passes_onnxs_own_runner():
    with warnings.catch_warnings(action="ignore"):
        runner = onnx.backend.test.BackendTest(isobit.onnx_backend)
    chosen = re.compile(
        r"test_(add(_bcast|_uint8)?|conv_with.*|gemm_.*|argmax_keep.*|where_.*|cast_(FLOAT_to_BFLOAT16|BFLOAT16_to_FLOAT))_cpu$"
    )
    cases = runner.test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestResult()
    unittest.TestSuite(map(cases, filter(chosen.match, dir(cases)))).run(result)
    assert (result.errors, result.failures, result.skipped) == ([], [], [])
    assert result.testsRun > 20
