"""PyTorch models as ONNX files, with inputs for them.

The real models come from the Hugging Face hub. The other architectures are small and have
seeded weights, since only their graphs matter.

Usage: onnx_exports.py FOLDER MODEL BATCH TOKENS    prints the paths of a real model and of its inputs
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

Inputs = dict[str, Any]


@dataclass
class Source:
    """A model, and a function from a batch size to seeded inputs."""

    load: Callable[[], Any]
    inputs: Callable[[int], Inputs]
    # The repository of a ready-made ONNX file.
    hub_export: str | None = None
    # PyTorch's newer exporter, for opsets from 18, fails on some models.
    opsets: tuple[int, ...] = (16, 20, 23)


class OneOutput(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, source: Source) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.model = source.load()
        self.names = list(source.inputs(1))
        self.eval()

    def forward(self, *inputs: Any) -> Any:
        return self.model(**dict(zip(self.names, inputs)))[0]


def floats(name: str, *shape: int) -> Callable[[int], Inputs]:
    seeded = torch.Generator
    return lambda n: {name: torch.randn(n, *shape, generator=seeded().manual_seed(1))}


def text(length: int, *more: str) -> Callable[[int], Inputs]:
    """The last sequence of a batch ends in padding."""

    def inputs(batch: int) -> Inputs:
        ids = torch.randint(
            5, 500, (batch, length), generator=torch.Generator().manual_seed(1)
        )
        mask = torch.ones_like(ids)
        mask[1:, length - 3 :] = 0
        others = {name: ids % 2 if "type" in name else ids.flip(1) for name in more}
        return {"input_ids": ids, "attention_mask": mask, **others}

    return inputs


def pretrained(name: str, repository: str) -> Callable[[], Any]:
    return lambda: getattr(transformers, name).from_pretrained(repository)


def seeded(name: str, **settings: Any) -> Callable[[], Any]:
    def load() -> Any:
        model = getattr(transformers, name)
        return model(model.config_class(**settings))

    return load


IMAGE = floats("pixel_values", 3, 224, 224)
REAL = {
    "minilm": Source(
        pretrained("BertModel", "sentence-transformers/all-MiniLM-L6-v2"),
        text(16, "token_type_ids"),
        hub_export="Xenova/all-MiniLM-L6-v2",
    ),
    "resnet-50": Source(
        pretrained("ResNetForImageClassification", "microsoft/resnet-50"), IMAGE
    ),
    "vit-base": Source(
        pretrained("ViTForImageClassification", "google/vit-base-patch16-224"), IMAGE
    ),
    "whisper-tiny-encoder": Source(
        lambda: pretrained("WhisperModel", "openai/whisper-tiny")().encoder,
        floats("input_features", 80, 3000),
    ),
}

SMALL_IMAGE = floats("pixel_values", 3, 64, 64)
LAYERS = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
WORDS = {"vocab_size": 512, "use_cache": False}
RESNET = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [8, 16, 24, 32],
    "depths": [1] * 4,
}
DETECTOR = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "num_queries": 10,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}
SEEDED = {
    "llama": Source(
        seeded("LlamaForCausalLM", **LAYERS, **WORDS, num_key_value_heads=2), text(12)
    ),
    "gpt2": Source(
        seeded("GPT2LMHeadModel", **WORDS, n_embd=32, n_layer=2, n_head=4), text(12)
    ),
    "t5": Source(
        seeded(
            "T5Model", **WORDS, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4
        ),
        text(40, "decoder_input_ids"),
        opsets=(16,),
    ),
    "deberta-v2": Source(
        seeded(
            "DebertaV2Model",
            **LAYERS,
            vocab_size=512,
            relative_attention=True,
            pos_att_type=["c2p", "p2c"],
            position_buckets=8,
        ),
        text(12),
    ),
    "modernbert": Source(
        seeded(
            "ModernBertModel",
            **LAYERS,
            vocab_size=512,
            pad_token_id=0,
            local_attention=4,
        ),
        text(12),
    ),
    "xlm-roberta": Source(seeded("XLMRobertaModel", **LAYERS, **WORDS), text(12)),
    "mamba": Source(
        seeded("MambaModel", **WORDS, hidden_size=16, num_hidden_layers=2),
        text(8),
        # The older exporter writes a malformed `Tile`, which onnxruntime refuses too.
        opsets=(20, 23),
    ),
    "swin": Source(
        seeded(
            "SwinModel",
            image_size=64,
            embed_dim=16,
            depths=[2, 2],
            num_heads=[2, 4],
            window_size=4,
        ),
        SMALL_IMAGE,
        opsets=(16,),
    ),
    "convnext-v2": Source(
        seeded("ConvNextV2Model", hidden_sizes=[8, 16, 24, 32], depths=[1] * 4),
        SMALL_IMAGE,
    ),
    "mobilenet-v2": Source(
        seeded("MobileNetV2Model", depth_multiplier=0.35, initializer_range=0.25),
        SMALL_IMAGE,
    ),
    "mobilevit": Source(
        seeded("MobileViTModel", hidden_sizes=[16, 16, 16], initializer_range=0.15),
        SMALL_IMAGE,
    ),
    "dinov2": Source(
        seeded(
            "Dinov2Model",
            hidden_size=32,
            num_hidden_layers=2,
            num_attention_heads=4,
            patch_size=8,
        ),
        SMALL_IMAGE,
    ),
    "segformer": Source(
        seeded(
            "SegformerForSemanticSegmentation", depths=[1] * 4, decoder_hidden_size=16
        ),
        SMALL_IMAGE,
    ),
    "dpt": Source(
        seeded(
            "DPTForDepthEstimation",
            **{**LAYERS, "num_hidden_layers": 4},
            image_size=64,
            backbone_out_indices=[0, 1, 2, 3],
            neck_hidden_sizes=[8, 8, 16, 16],
            fusion_hidden_size=16,
            initializer_range=0.1,
        ),
        SMALL_IMAGE,
    ),
    "detr": Source(
        seeded("DetrForObjectDetection", **DETECTOR, backbone_config=RESNET),
        SMALL_IMAGE,
    ),
    "rt-detr": Source(
        seeded(
            "RTDetrForObjectDetection",
            **DETECTOR,
            encoder_hidden_dim=32,
            decoder_in_channels=[32] * 3,
            initializer_range=0.1,
            backbone_config={**RESNET, "out_indices": [2, 3, 4]},
        ),
        SMALL_IMAGE,
    ),
    "wav2vec2": Source(
        seeded(
            "Wav2Vec2Model",
            **LAYERS,
            conv_dim=[16] * 7,
            num_conv_pos_embedding_groups=4,
        ),
        floats("input_values", 4000),
    ),
    "encodec-decoder": Source(
        lambda: seeded("EncodecModel", num_filters=4, hidden_size=16)().decoder,
        floats("hidden_states", 16, 9),
        opsets=(16,),
    ),
}


def export(name: str, source: Source, folder: Path, opset: int = 20) -> Path:
    """Opsets before 18 take the TorchScript exporter, which made most files on the hub."""
    if source.hub_export:
        return Path(hf_hub_download(source.hub_export, "onnx/model.onnx"))
    path = folder / f"{name}-{opset}.onnx"
    if path.exists():
        return path
    inputs = source.inputs(2)
    options: dict[str, Any] = {
        "dynamo": False,
        "dynamic_axes": {name: {0: "batch"} for name in inputs},
    }
    if opset >= 18:
        options = {
            "dynamic_shapes": (tuple({0: torch.export.Dim.AUTO} for _ in inputs),)
        }
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            OneOutput(source),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            opset_version=opset,
            verbose=False,
            **options,
        )
    return path


def main() -> None:
    folder, name = Path(sys.argv[1]), sys.argv[2]
    batch, tokens = map(int, sys.argv[3:])
    folder.mkdir(parents=True, exist_ok=True)
    inputs = text(tokens, "token_type_ids") if tokens else REAL[name].inputs
    path = folder / f"{name}-{batch}x{tokens}.npz"
    np.savez(path, **{key: x.numpy() for key, x in inputs(batch).items()})
    print(export(name, REAL[name], folder), path, sep="\n")


if __name__ == "__main__":
    main()
