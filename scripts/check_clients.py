"""Check `isobit serve` with the openai package, LangChain and lm-evaluation-harness.

Usage: check_clients.py ISOBIT
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import openai
from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings
from openai.types import Completion, CreateEmbeddingResponse, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families
from server_process import ENCODER, MODEL, Server, serving

QUESTION = "What is the capital of France?"
MESSAGES: Any = [{"role": "user", "content": QUESTION}]
CITY: Any = {
    "title": "city",
    "description": "A city.",
    "type": "object",
    "properties": {"name": {"enum": ["Oslo", "Paris"]}, "large": {"type": "boolean"}},
    "required": ["name", "large"],
    "additionalProperties": False,
}
# SmolLM2's own template prints no tools.
TOOL_TEMPLATE = """{% if tools %}<|im_start|>system
Call one of these inside <tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
CAPITALS = {"France": "Paris", "Norway": "Oslo", "Japan": "Tokyo", "Peru": "Lima"}
TASKS: dict[str, dict[str, object]] = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "number",
        "metric_list": [{"metric": "acc"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": " {{city}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{passage}}",
        "metric_list": [{"metric": "word_perplexity"}],
    },
}


def strictly(kind: Any, text: str) -> Any:
    return kind.model_validate_json(text, strict=True)


def chunks(server: Server, path: str, **body: object) -> list[str]:
    lines = server.call(path, {**body, "stream": True})[1].splitlines()
    return [line[6:] for line in lines if line.startswith("data: {")]


def check_openai(server: Server) -> None:
    client: Any = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)
    assert [model.id for model in client.models.list()] == [MODEL, ENCODER]
    strictly(Model, client.models.with_raw_response.retrieve(MODEL).text)

    ask = {"model": MODEL, "messages": MESSAGES, "max_tokens": 20, "seed": 1}
    ask |= {"logprobs": True, "top_logprobs": 2, "n": 2, "temperature": 0.3}
    raw = client.chat.completions.with_raw_response.create(**ask)
    whole = strictly(ChatCompletion, raw.text)
    assert "Paris" in whole.choices[0].message.content
    with client.chat.completions.stream(**ask) as stream:
        streamed = stream.get_final_completion()
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        assert one.message.content == other.message.content
    events = client.chat.completions.create(**ask, stream=True)
    last = [event.choices[0] for event in events][-1]
    assert last.isobit == whole.choices[last.index].isobit
    usage = {"include_usage": True}
    for chunk in chunks(server, "/v1/chat/completions", **ask, stream_options=usage):
        strictly(ChatCompletionChunk, chunk)

    ask = {"model": MODEL, "prompt": [QUESTION, "One, two"], "logprobs": 2}
    strictly(Completion, client.completions.with_raw_response.create(**ask).text)
    # The package's types lack two nulls that its API has: the score of an echoed
    # prompt's first token, and the `finish_reason` of a chunk that is not the last.
    echoed = server.post("/v1/completions", {**ask, "echo": True})
    for choice in echoed["choices"]:
        for name in ("token_logprobs", "top_logprobs"):
            assert choice["logprobs"][name].pop(0) is None
    strictly(Completion, json.dumps(echoed))
    for chunk in chunks(server, "/v1/completions", **ask):
        ended = chunk.replace('"finish_reason":null', '"finish_reason":"stop"')
        strictly(Completion, ended)

    ask = {"model": ENCODER, "input": ["one", "two"]}
    raw = client.embeddings.with_raw_response.create(**ask, encoding_format="float")
    floats = strictly(CreateEmbeddingResponse, raw.text)
    assert client.embeddings.create(**ask).data[1].embedding == floats.data[1].embedding

    try:
        client.chat.completions.create(model=MODEL, messages=MESSAGES, verbosity="low")
    except openai.BadRequestError as error:
        assert error.param == "verbosity"
    else:
        sys.exit("an unsupported field was taken")
    families = text_string_to_metric_families(server.call("/metrics")[1])
    assert "isobit_energy_joules" in [family.name for family in families]


def check_langchain(server: Server) -> None:
    common: Any = {"base_url": server.url, "api_key": "none", "max_retries": 0}
    chat = ChatOpenAI(model=MODEL, temperature=0, max_completion_tokens=40, **common)
    answer = chat.invoke(QUESTION)
    assert "Paris" in answer.text and answer.usage_metadata
    assert "".join(chunk.text for chunk in chat.stream(QUESTION)) == answer.text
    assert chat.with_structured_output(CITY).invoke(QUESTION)["name"] == "Paris"
    text = OpenAI(model=MODEL, temperature=0, max_tokens=4, **common)
    assert "Paris" in text.invoke("The capital of France is")
    encoder = OpenAIEmbeddings(
        model=ENCODER, check_embedding_ctx_length=False, **common
    )
    assert encoder.embed_documents(["a", "b"])[1] == encoder.embed_query("b")


def check_tools(isobit: Path, folder: Path) -> None:
    cache = Path(os.environ.get("HF_HUB_CACHE", Path.home() / ".cache/huggingface/hub"))
    repository = cache / f"models--{MODEL.replace('/', '--')}"
    for file in (
        repository / "snapshots" / (repository / "refs/main").read_text()
    ).iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    with serving(isobit, "--model", folder, "--served-model-name=m") as server:
        tools = [{"type": "function", "function": {"name": "city", "parameters": CITY}}]
        ask = {"messages": MESSAGES, "tools": tools, "tool_choice": "required"}
        whole = strictly(ChatCompletion, server.call("/v1/chat/completions", ask)[1])
        assert whole.choices[0].finish_reason == "tool_calls"
        for chunk in chunks(server, "/v1/chat/completions", **ask):
            strictly(ChatCompletionChunk, chunk)

        common: Any = {"base_url": server.url, "api_key": "none"}
        chat = ChatOpenAI(model="m", temperature=0, max_completion_tokens=40, **common)
        call = chat.bind_tools([CITY], tool_choice="city").invoke(QUESTION)
        assert call.tool_calls[0]["args"]["name"] == "Paris"
        result = {"role": "tool", "tool_call_id": call.tool_calls[0]["id"]}
        history: Any = [*MESSAGES, call, {**result, "content": "Yes."}]
        assert chat.bind_tools([CITY]).invoke(history).text


def write_tasks(folder: Path) -> None:
    words = (Path(__file__).parent.parent / "LICENSE-APACHE").read_text("utf-8").split()
    records = [
        {
            "question": f"{opening}The capital of {land} is",
            "city": city,
            "number": number,
        }
        for opening in ("", "Geography. ")
        for number, (land, city) in enumerate(CAPITALS.items())
    ]
    for number, record in enumerate(records):
        record["passage"] = " ".join(words[100 * number :][: 40 * (number + 1)])
    data = folder / "data.jsonl"
    data.write_text("\n".join(map(json.dumps, records)))
    for name, fields in TASKS.items():
        task = {"task": name, "dataset_path": "json", "test_split": "train"}
        files = {"dataset_kwargs": {"data_files": str(data)}, "doc_to_text": "question"}
        (folder / f"{name}.yaml").write_text(json.dumps(task | files | fields))


def evaluate(server: Server, folder: Path, concurrency: int, batch: int) -> Any:
    """The metrics, and the model's response to every sample."""
    output = folder / f"results-{concurrency}-{batch}"
    options = f"model={MODEL},base_url={server.url}/completions,max_length=256"
    options += f",tokenizer_backend=remote,num_concurrent={concurrency}"
    command = [sys.executable, "-m", "lm_eval", "--model=local-completions"]
    command += [f"--model_args={options}", f"--batch_size={batch}", "--log_samples"]
    command += [f"--tasks={','.join(TASKS)}", f"--include_path={folder}"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    done = subprocess.run(
        [*command, f"--output_path={output}"],
        env=os.environ | offline,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    results = json.loads(next(output.rglob("results_*.json")).read_text())["results"]
    samples = [
        [json.loads(line)["resps"] for line in file.read_text().splitlines()]
        for file in sorted(output.rglob("samples_*.jsonl"))
    ]
    assert len(samples) == len(TASKS)
    return results, samples


def check_lm_eval(server: Server, folder: Path) -> None:
    write_tasks(folder)
    results, samples = evaluate(server, folder, 1, 1)
    assert results["choice"]["acc,none"] > 0.7, results
    for concurrency, batch in [(8, 1), (3, 4)]:
        assert evaluate(server, folder, concurrency, batch) == (results, samples)
    print(json.dumps(results))


def main() -> None:
    isobit = Path(sys.argv[1]).resolve()
    with serving(isobit, "--model", MODEL, "--embedding-model", ENCODER) as server:
        check_openai(server)
        check_langchain(server)
        with tempfile.TemporaryDirectory() as folder:
            check_lm_eval(server, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        check_tools(isobit, Path(folder))
    print("openai, LangChain and lm_eval work")


if __name__ == "__main__":
    main()
