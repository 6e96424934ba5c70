import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import isobit

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def tiny():
    return isobit.Model("random:tiny")


@pytest.fixture(scope="session")
def smol():
    return isobit.Model()


@pytest.fixture(scope="session")
def python():
    """Runs a new interpreter, which must not hang."""

    def run(*arguments, code=0):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert done.returncode == code, done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """An ONNX file, from `x` [batch, 3] and an optional `shift` to `y` and `label`."""
    weights = np.arange(12, dtype=np.float32).reshape(3, 4) / 7
    info = helper.make_tensor_value_info
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "w"], ["product"]),
            helper.make_node("Add", ["product", "shift"], ["y"]),
            helper.make_node("ArgMax", ["y"], ["label"], axis=1, keepdims=0),
        ],
        "classifier",
        [
            info("x", TensorProto.FLOAT, ["batch", 3]),
            info("shift", TensorProto.FLOAT, [4]),
        ],
        [
            info("y", TensorProto.FLOAT, [None, 4]),
            info("label", TensorProto.INT64, ["batch"]),
        ],
        [
            numpy_helper.from_array(weights, "w"),
            numpy_helper.from_array(np.ones(4, np.float32), "shift"),
        ],
        doc_string="of the graph",
    )
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", 20)],
        ir_version=10,
        producer_name="tests",
        domain="example",
        model_version=3,
        doc_string="of the model",
    )
    helper.set_model_props(model, {"labels": "a,b,c,d"})
    path = tmp_path_factory.mktemp("onnx") / "classifier.onnx"
    onnx.save(model, path)
    return path
