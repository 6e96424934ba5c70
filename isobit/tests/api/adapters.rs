//! LoRA adapters.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use isobit::formats::safetensors;
use isobit::models::{Lora, Message, Model, ModelOptions, SaveOptions};
use isobit::train::{Checkpoint, Optimizer, Sequence, TrainOptions, Trainer};
use isobit::{DType, Reason, Result, Tensor};
use serde_json::{Value, json};

use crate::folders::{self, Folder};
use crate::gguf_file::{self, File};
use crate::training::{assert_gradients_add_in_order, batch, train};
use crate::{assert_error, bits, cpu, every_device, mutations, uniform};

const IDS: [u32; 7] = [1, 2, 3, 4, 5, 1, 2];

fn options() -> TrainOptions {
    TrainOptions::new()
        .batch(3)
        .tokens(8)
        .optimizer(Optimizer::adamw(0.02))
        .lora(Lora::new(3).alpha(5.0))
}

fn tuned(model: &Model) -> Result<Trainer> {
    let mut trainer = Trainer::new(model, &options())?;
    for step in 0..3 {
        trainer.step(&batch(model, step, &[9, 5, 7]))?;
    }
    Ok(trainer)
}

fn tiny_with(adapter: &Path) -> Result<Model> {
    Model::load_with("random:tiny", &cpu(), &ModelOptions::new().lora_adapter(adapter))
}

fn largest_difference(a: &Tensor, b: &Tensor) -> Result<f32> {
    let pairs = a.values::<f32>()?.iter().zip(b.values::<f32>()?);
    Ok(pairs.map(|(a, b)| (a - b).abs()).fold(0.0, f32::max))
}

#[test]
fn each_architecture_trains_alike_from_a_folder_and_from_gguf_then_loads_and_merges() -> Result<()>
{
    for architecture in ["llama", "qwen2", "qwen3", "gpt2"] {
        let folder = Folder::new();
        folder.write(
            "model.safetensors",
            folders::safetensors(gguf_file::weights(architecture).iter(), 0),
        );
        let base = folder.load(gguf_file::config(architecture))?;
        let before = base.logits(&IDS, 7)?;
        assert_eq!(base.trainable_lora(&Lora::new(2))?.logits(&IDS, 7)?, before);

        let trainer = tuned(&base)?;
        assert_eq!(
            tuned(&gguf_file::load(&File::new(architecture).bytes(), &cpu())?)?.hash()?,
            trainer.hash()?
        );
        let after = trainer.model().logits(&IDS, 7)?;
        assert!(largest_difference(&after, &before)? > 0.01 && base.logits(&IDS, 7)? == before);

        let adapter = tempfile::tempdir().unwrap();
        trainer.model().save(adapter.path())?;
        let loaded = Model::load(adapter.path(), &cpu())?;
        assert_eq!(loaded.logits(&IDS, 2)?, after, "{architecture}");

        let merged = tempfile::tempdir().unwrap();
        loaded.save_with(merged.path(), &SaveOptions::new().merge(true))?;
        let merged = Model::load(merged.path(), &cpu())?;
        assert!(
            !merged.has_adapter() && largest_difference(&merged.logits(&IDS, 7)?, &after)? < 1e-4
        );
    }
    Ok(())
}

#[test]
fn an_adapters_gradients_are_those_of_the_plain_rules() -> Result<()> {
    let gpt2 = Folder::new();
    gpt2.write("model.safetensors", folders::safetensors(gguf_file::weights("gpt2").iter(), 0));
    let models = [
        Model::load("random:tiny", &cpu())?,
        Model::load("random:tiny:q4_0", &cpu())?,
        gpt2.load(gguf_file::config("gpt2"))?,
    ];
    for model in models {
        let trainer = tuned(&model)?;
        for recomputes in [false, true] {
            let options = TrainOptions::new().tokens(8).recompute(recomputes);
            assert_gradients_add_in_order(trainer.model(), &[9, 4, 7], options)?;
        }
    }
    Ok(())
}

#[test]
fn every_block_type_trains_as_its_weights_widened_on_every_device() -> Result<()> {
    let mut devices = every_device().into_iter().cycle();
    for &dtype in DType::BLOCKS.iter() {
        let mut file = File::new("llama").quantised(&[dtype]);
        let packed = gguf_file::load(&file.bytes(), &devices.next().unwrap())?;
        file.tensors.values_mut().for_each(|tensor| *tensor = tensor.to_dtype(DType::F32).unwrap());
        let widened = gguf_file::load(&file.bytes(), &cpu())?;
        assert_eq!(
            train(&packed, &options(), 2, &[5])?,
            train(&widened, &options(), 2, &[5])?,
            "{dtype}"
        );
    }
    Ok(())
}

#[test]
fn both_passes_read_one_packed_copy_of_each_frozen_weight() -> Result<()> {
    for name in ["random:tiny", "random:tiny:q4_0"] {
        let trainer = Trainer::new(&Model::load(name, &cpu())?, &options())?;
        let mut layouts = BTreeMap::<String, HashSet<_>>::new();
        for call in trainer.program().plan().calls() {
            for (input, ty) in call.call.inputs().iter().enumerate() {
                // The other large constants are RoPE's tables.
                if call.constants[input]
                    && ty.rank() == 2
                    && ty.shape()[0] != trainer.model().context()
                    && ty.len() > 1024
                {
                    assert_ne!(ty.dtype(), DType::F32, "{}", call.call);
                    layouts
                        .entry(ty.to_string())
                        .or_default()
                        .insert(call.lowering.layout(input).map(|layout| layout.key()));
                }
            }
        }
        assert!(layouts.len() >= 3 && layouts.values().all(|keys| keys.len() == 1), "{layouts:?}");
        assert!(
            trainer.program().plan().kernels().any(|id| id.starts_with("cpu/linear_transpose"))
        );
    }
    Ok(())
}

#[test]
fn a_checkpoint_names_its_frozen_model_and_refuses_another() -> Result<()> {
    let mut folder = Folder::new();
    let base = folder.load(json!({}))?;
    let mut trainer = tuned(&base)?;
    let saved = tempfile::tempdir().unwrap();
    let path = saved.path().join("run.isobit");
    trainer.save_checkpoint(&path, &[])?;
    let resume = |checkpoint: Checkpoint| {
        Trainer::resume(&checkpoint, &cpu(), &ModelOptions::new(), &checkpoint.options())
    };
    let mut resumed = resume(Checkpoint::open(&path)?)?;
    let next = batch(&base, 9, &[6]);
    assert_eq!(resumed.step(&next)?, trainer.step(&next)?);
    assert_eq!(resumed.hash()?, trainer.hash()?);

    let copy = Folder::new();
    copy.load(json!({}))?;
    folder.tensors.insert("model.norm.weight".into(), uniform(99, &[12], 1.0));
    folder.write("model.safetensors", folders::safetensors(folder.tensors.iter(), 0));
    assert_eq!(
        resume(Checkpoint::open(&path)?).unwrap_err().reason(),
        Some(&Reason::CheckpointMismatch)
    );
    assert_eq!(resume(Checkpoint::open(&path)?.base_model(copy.root.path()))?.losses().len(), 3);
    Ok(())
}

#[test]
fn the_rows_that_fill_a_group_read_no_weight_that_the_batch_does_not() -> Result<()> {
    let mut folder = Folder::new();
    let mut embedding = uniform(0, &[6, 12], 1.0).values::<f32>()?.to_vec();
    folder.tensors.insert("lm_head.weight".into(), Tensor::new([6, 12], &embedding)?);
    embedding[0] = f32::INFINITY;
    folder.tensors.insert("model.embed_tokens.weight".into(), Tensor::new([6, 12], &embedding)?);
    folder.write("model.safetensors", folders::safetensors(folder.tensors.iter(), 0));
    let model = folder.load(json!({ "tie_word_embeddings": false }))?;
    let hash = |group| {
        let mut trainer = Trainer::new(&model, &options().tokens(3).group(group))?;
        trainer.step(&[[1, 2, 3, 4], [2, 3, 4, 5], [5, 1, 1, 2]].map(Sequence::new))?;
        trainer.hash()
    };
    assert_eq!(hash(2)?, hash(1)?);
    Ok(())
}

/// A saved adapter of `random:tiny`, whose files a test can change.
struct Saved {
    root: tempfile::TempDir,
    config: Value,
    tensors: BTreeMap<String, Tensor>,
}

impl Saved {
    fn new() -> Result<Self> {
        let root = tempfile::tempdir().unwrap();
        tuned(&Model::load("random:tiny", &cpu())?)?.model().save(root.path())?;
        let config = serde_json::from_slice(
            &std::fs::read(root.path().join("adapter_config.json")).unwrap(),
        )
        .unwrap();
        let tensors = safetensors::read(root.path().join("adapter_model.safetensors"))?;
        Ok(Self { root, config, tensors })
    }

    fn load(&self, settings: Value) -> Result<Model> {
        let mut config = self.config.clone();
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        std::fs::write(self.root.path().join("adapter_config.json"), format!("\u{feff}{config:#}"))
            .unwrap();
        let weights = self.root.path().join("adapter_model.safetensors");
        std::fs::write(weights, folders::safetensors(self.tensors.iter(), 0)).unwrap();
        tiny_with(self.root.path())
    }

    fn logits(&self, settings: Value) -> Result<Vec<u32>> {
        Ok(bits(self.load(settings)?.logits(&IDS, 7)?.values()?))
    }
}

#[test]
fn every_spelling_of_an_adapters_settings_is_honoured() -> Result<()> {
    let saved = Saved::new()?;
    let expected = saved.logits(json!({}))?;
    for settings in [
        json!({ "target_modules": "all-linear", "lora_dropout": 0.1, "task_type": null, "use_dora": false }),
        json!({ "target_modules": r".*\.(self_attn|mlp)\.\w+", "modules_to_save": [], "loftq_config": {} }),
        json!({ "r": 9, "rank_pattern": { r"\w+_proj": 3 }, "lora_alpha": 1, "alpha_pattern": { "^model.*": 5.0 } }),
        json!({ "layers_to_transform": [0, 1], "layers_pattern": ["h", "layers"] }),
        json!({ "use_rslora": true, "lora_alpha": 5.0 / 3f64.sqrt(), "init_lora_weights": "gaussian" }),
    ] {
        assert_eq!(saved.logits(settings.clone())?, expected, "{settings}");
    }
    assert_ne!(saved.logits(json!({ "alpha_pattern": { "v_proj": 6 } }))?, expected);
    Ok(())
}

#[test]
fn an_adapter_that_would_compute_something_else_is_refused_by_name() -> Result<()> {
    let mut saved = Saved::new()?;
    for (settings, words) in [
        (json!({ "use_dora": true }), "`use_dora` is true"),
        (json!({ "peft_type": "IA3" }), "`peft_type`"),
        (json!({ "bias": "all" }), "`bias`"),
        (json!({ "modules_to_save": ["lm_head"] }), "`modules_to_save`"),
        (json!({ "init_lora_weights": "pissa" }), "also changes the base model's weights"),
        (json!({ "a_later_variant": 2 }), "`a_later_variant`"),
        (json!({ "r": 4 }), "rank 4 need floats of"),
        (json!({ "exclude_modules": ["q_proj"] }), "q_proj.lora_A.weight` is no part"),
        (json!({ "layers_to_transform": 0 }), "layers.1.mlp.down_proj.lora_A.weight` is no part"),
        (
            json!({ "layers_to_transform": [0, 1], "layers_pattern": "h" }),
            "names none of the linear layers",
        ),
        (json!({ "target_modules": ["c_attn"] }), "names none of the linear layers"),
        (json!({ "alpha_pattern": { "q_proj": 1, "self_attn.*": 2 } }), "two values"),
    ] {
        assert_error(saved.load(settings), words);
    }
    saved.tensors.pop_first();
    assert_error(
        saved.load(json!({})),
        "there is no tensor `base_model.model.model.layers.0.mlp.down_proj.lora_A",
    );
    let model = Model::load("random:tiny", &cpu())?;
    assert_error(
        model.trainable_lora(&Lora::new(2).targets(["query"])),
        "linear layers are down_proj, gate_proj",
    );
    assert_error(model.trainable_lora(&Lora::new(0)), "rank must be from 1");
    assert_error(model.save(saved.root.path()), "would be taken for the saved model's adapter");
    Ok(())
}

#[test]
fn an_adapters_own_template_and_stop_tokens_apply_and_are_saved_again() -> Result<()> {
    let saved = Saved::new()?;
    std::fs::write(saved.root.path().join("chat_template.jinja"), "Q: {{ messages[0].content }}")
        .unwrap();
    std::fs::write(saved.root.path().join("generation_config.json"), r#"{"eos_token_id": 33}"#)
        .unwrap();
    let again = tempfile::tempdir().unwrap();
    saved
        .load(json!({}))?
        .trainable()?
        .save_with(again.path(), &SaveOptions::new().dtype(DType::BF16))?;
    let model = tiny_with(again.path())?;
    assert_eq!(model.render(&[Message::user("hi")])?, "Q: hi");
    assert!(model.stop_tokens().contains(&33));
    for (name, tensor) in safetensors::read(again.path().join("adapter_model.safetensors"))? {
        assert_eq!(tensor, saved.tensors[&name].to_dtype(DType::BF16)?);
    }
    Ok(())
}

#[test]
fn no_damaged_file_of_an_adapter_causes_a_panic() -> Result<()> {
    let saved = Saved::new()?;
    for name in ["adapter_config.json", "adapter_model.safetensors"] {
        let path = saved.root.path().join(name);
        let whole = std::fs::read(&path).unwrap();
        let loads = |bytes: &Vec<u8>| {
            std::fs::write(&path, bytes).unwrap();
            tiny_with(saved.root.path()).is_ok()
        };
        assert!(mutations(&whole, 2000).take(60).filter(loads).count() < 40);
        assert!(loads(&whole));
    }
    Ok(())
}
