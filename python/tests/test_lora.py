import numpy as np
import peft
import pytest
import torch
import transformers

import isobit

IDS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]
SIZES = {
    "vocab_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "hidden_size": 16,
}
CONFIGS = {
    "llama": {"intermediate_size": 24, "num_key_value_heads": 1},
    "qwen2": {"intermediate_size": 24, "num_key_value_heads": 2},
    "gpt2": {
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
}


@pytest.fixture(scope="module", params=CONFIGS)
def base(request, tiny, tmp_path_factory):
    """A folder with a seeded model of each architecture, and the tokenizer of bytes."""
    folder = tmp_path_factory.mktemp(request.param)
    tiny.save(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        request.param, **SIZES, **CONFIGS[request.param], initializer_range=0.2
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def in_pytorch(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


def assert_same_logits(ours, theirs):
    with torch.no_grad():
        expected = theirs(torch.tensor([IDS])).logits[0].numpy()
    np.testing.assert_allclose(ours.logits(IDS), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1},
        {"target_modules": r".*\.1\.mlp\..*(proj|fc)", "lora_alpha": 0.7},
        {
            "layers_to_transform": [1],
            "layers_pattern": ["layers", "h"],
            "target_modules": ["up_proj", "c_fc"],
        },
        {
            "target_modules": "all-linear",
            "exclude_modules": ["k_proj", "c_fc"],
            "rank_pattern": {"c_attn": 2, "1.self_attn.q_proj": 5},
            "alpha_pattern": {"mlp.*": 1},
        },
    ],
)
def test_pefts_adapters_load_and_merge(base, settings, tmp_path):
    config = peft.LoraConfig(
        r=3, init_lora_weights=False, task_type="CAUSAL_LM", **settings
    )
    theirs = peft.get_peft_model(in_pytorch(base), config).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    ours = isobit.Model(lora_adapter=tmp_path / "adapter")
    assert_same_logits(ours, theirs)
    assert np.abs(ours.logits(IDS) - isobit.Model(base).logits(IDS)).max() > 0.01
    ours.save(tmp_path / "merged", merge=True)
    assert_same_logits(ours, in_pytorch(tmp_path / "merged"))


@pytest.mark.filterwarnings("error::UserWarning")
def test_peft_loads_our_adapter_and_trains_it_alike(base, tmp_path):
    trainer = isobit.Trainer(
        isobit.Model(base),
        batch=1,
        tokens=9,
        optimizer=isobit.AdamW(0.01),
        lora=isobit.Lora(4, alpha=6),
    )
    trainer.model.save(tmp_path / "first")
    theirs = peft.PeftModel.from_pretrained(
        in_pytorch(base), tmp_path / "first", is_trainable=True
    )
    optimizer = torch.optim.AdamW(theirs.parameters(), lr=0.01)
    ids = torch.tensor([IDS])
    for _ in range(5):
        loss = theirs(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert trainer.step([isobit.Sequence(IDS)]).loss == pytest.approx(
            loss.item(), rel=1e-4
        )
    assert trainer.losses[-1] < 0.9 * trainer.losses[0]
    trainer.model.save(tmp_path / "last")
    assert_same_logits(
        trainer.model,
        peft.PeftModel.from_pretrained(in_pytorch(base), tmp_path / "last"),
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["lm_head", "q_proj", "c_attn"]}, "lm_head"),
    ],
)
def test_other_kinds_of_adapter_are_refused(base, settings, words, tmp_path):
    peft.get_peft_model(in_pytorch(base), peft.LoraConfig(**settings)).save_pretrained(
        tmp_path
    )
    with pytest.raises(isobit.UnsupportedError, match=words):
        isobit.Model(base, lora_adapter=tmp_path)


def test_a_model_saved_in_bf16_loads_as_that(tiny, tmp_path):
    tiny.save(tmp_path, dtype="bf16")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto")
    assert loaded.dtype == torch.bfloat16
    assert isobit.Model(tmp_path).logits(IDS).tobytes() == tiny.logits(IDS).tobytes()


def test_an_adapters_trainer_samples_its_own_bits_and_resumes(tiny, tmp_path):
    lora = isobit.Lora(2, targets=["v_proj", "down_proj"], seed=3)
    trainer = isobit.Trainer(tiny, batch=1, tokens=16, lora=lora, recompute=True)
    trainer.step([isobit.Sequence(IDS)])
    trainer.save_checkpoint(tmp_path / "run.isobit")
    answer = trainer.model.generate(IDS, max_tokens=4, temperature=1)
    sequence = isobit.Sequence.completion(IDS, answer.tokens)
    assert trainer.step([sequence]).logprobs[0][-4:] == list(answer.logprobs)
    resumed = isobit.Trainer.resume(tmp_path / "run.isobit")
    resumed.step([sequence])
    assert resumed.hash() == trainer.hash()
