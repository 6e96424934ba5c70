import json

import pytest

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Peru": "Lima"}
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "number",
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "passage",
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "city",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 12},
    },
}


@pytest.fixture
def evaluate(python, root, tmp_path, monkeypatch):
    """Runs the harness's command, and gives the responses of each task."""
    words = (root / "LICENSE-APACHE").read_text().split()
    records = [
        {
            "question": f"The capital of {land} is",
            "city": city,
            "number": n,
            "passage": " ".join(words[: 50 * n + 9]),
        }
        for n, (land, city) in enumerate(CAPITALS.items())
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    for name, fields in TASKS.items():
        task = {
            "task": name,
            "dataset_path": "json",
            "test_split": "train",
            "doc_to_text": "question",
        }
        files = {"dataset_kwargs": {"data_files": str(tmp_path / "data.jsonl")}}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task | files | fields))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(model, more, *flags):
        output = tmp_path / f"results-{len(list(tmp_path.iterdir()))}"
        options = [
            f"--model={model}",
            f"--model_args=pretrained={MODEL},max_length=96{more}",
            "--log_samples",
        ]
        paths = [
            f"--tasks={','.join(TASKS)}",
            f"--include_path={tmp_path}",
            f"--output_path={output}",
        ]
        python("-m", "isobit.lm_eval", *options, *paths, *flags)
        files = [next(output.rglob(f"samples_{name}_*.jsonl")) for name in TASKS]
        return [
            [json.loads(line)["resps"] for line in file.read_text().splitlines()]
            for file in files
        ]

    return run


@pytest.mark.parametrize("flags", [[], ["--apply_chat_template"]])
def test_results_are_the_hf_models_and_do_not_depend_on_the_batch(
    smol, evaluate, flags
):
    choices, rolling, texts = ours = evaluate("isobit", "", *flags)
    assert evaluate("isobit", "", "--batch_size=3", *flags) == ours

    theirs = evaluate("hf", ",dtype=float32", "--device=cpu", *flags)
    assert texts == theirs[2]
    assert [float(x[0][0]) for x in rolling] == pytest.approx(
        [float(x[0][0]) for x in theirs[1]], rel=1e-4
    )
    for own, other in zip(choices, theirs[0], strict=True):
        assert [float(x[0][0]) for x in own] == pytest.approx(
            [float(x[0][0]) for x in other], abs=1e-3
        )
        assert [x[0][1] for x in own] == [x[0][1] for x in other]
