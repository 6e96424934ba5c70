//! What sentence-transformers does around the encoder: prompts, the limit on tokens, pooling and normalising.

use std::collections::BTreeMap;

use isobit_core::{Error, Result, ensure};
use isobit_formats::ConfigMap;
use isobit_formats::folder::{self, Folder, SentenceModule};
use serde_json::{Value, json};

/// How a text's tokens become one vector.
#[derive(Clone, Copy)]
pub(super) enum Pooling {
    First,
    Max,
    Mean,
    MeanOverSqrt,
    WeightedMean,
    Last,
}

/// Each mode's name, and its older flag. Several flags are joined in this order.
const POOLINGS: [(&str, &str, Pooling); 6] = [
    ("cls", "pooling_mode_cls_token", Pooling::First),
    ("max", "pooling_mode_max_tokens", Pooling::Max),
    ("mean", "pooling_mode_mean_tokens", Pooling::Mean),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", Pooling::MeanOverSqrt),
    ("weightedmean", "pooling_mode_weightedmean_tokens", Pooling::WeightedMean),
    ("lasttoken", "pooling_mode_lasttoken", Pooling::Last),
];

pub(super) struct Modules {
    /// The limit that the files give, apart from the encoder's own.
    pub(super) max_tokens: Option<usize>,
    pub(super) lowercases: bool,
    /// Their vectors are joined.
    pub(super) poolings: Vec<Pooling>,
    pub(super) pools_prompt: bool,
    pub(super) normalises: bool,
    /// How many leading elements of the finished vector are kept.
    pub(super) kept_size: Option<usize>,
    pub(super) prompts: BTreeMap<String, String>,
    pub(super) default_prompt: Option<String>,
}

impl Modules {
    /// A folder without modules has the mean of its tokens, as in sentence-transformers.
    pub(super) fn read(folder: &Folder) -> Result<Self> {
        let mut modules = Self {
            max_tokens: None,
            lowercases: false,
            poolings: vec![Pooling::Mean],
            pools_prompt: true,
            normalises: false,
            kept_size: None,
            prompts: BTreeMap::new(),
            default_prompt: None,
        };
        modules.apply(folder, folder::TOKENIZER_CONFIG, Self::read_tokenizer)?;
        if !folder.has(folder::MODULES) {
            return Ok(modules);
        }
        let listed = SentenceModule::read_all(folder)?;
        let classes: Vec<&str> = listed.iter().map(class_name).collect();
        modules.normalises = classes == ["Transformer", "Pooling", "Normalize"];
        let is_supported = modules.normalises || classes == ["Transformer", "Pooling"];
        if !is_supported || !listed[0].path.is_empty() {
            let problem = format!(
                "it has the modules {classes:?}, but only a Transformer in the model's own folder, Pooling and Normalize are supported"
            );
            return Err(Error::unsupported(problem).in_file(&folder.path(folder::MODULES)));
        }
        modules.apply(folder, folder::SENTENCE_BERT_CONFIG, Self::read_transformer)?;
        modules.apply(folder, folder::SENTENCE_CONFIG, Self::read_prompts)?;

        let pooling = listed[1].config_file().unwrap_or_default();
        if pooling.is_empty() || !folder.has(&pooling) {
            return Err(folder::missing(&folder.path(&listed[1].path).join(folder::CONFIG)));
        }
        modules.apply(folder, &pooling, Self::read_pooling)?;
        if let Some(normalize) = listed.get(2).and_then(SentenceModule::config_file) {
            modules.apply(folder, &normalize, |_, settings| {
                settings.expect("module_input_name", "sentence_embedding".into())?;
                settings.expect("module_output_name", "sentence_embedding".into())
            })?;
        }
        Ok(modules)
    }

    fn apply(
        &mut self,
        folder: &Folder,
        file: &str,
        read: fn(&mut Self, &ConfigMap) -> Result<()>,
    ) -> Result<()> {
        read(self, &folder.optional_json(file)?).map_err(|error| error.in_file(&folder.path(file)))
    }

    fn read_tokenizer(&mut self, settings: &ConfigMap) -> Result<()> {
        // 1e30 stands for no limit.
        self.max_tokens = settings.get::<f64>("model_max_length")?.map(|tokens| tokens as usize);
        settings.expect("truncation_side", "right".into())
    }

    fn read_transformer(&mut self, settings: &ConfigMap) -> Result<()> {
        self.max_tokens = settings.get("max_seq_length")?.or(self.max_tokens);
        self.lowercases = settings.get("do_lower_case")?.unwrap_or(false);
        let text = json!({ "method": "forward", "method_output_name": "last_hidden_state" });
        for (name, value) in &settings.0 {
            match name.as_str() {
                "max_seq_length" | "do_lower_case" => {}
                "transformer_task" => settings.expect(name, "feature-extraction".into())?,
                "modality_config" => settings.expect(name, json!({ "text": text }))?,
                "module_output_name" => settings.expect(name, "token_embeddings".into())?,
                _ if value.is_null() || *value == json!({}) => {}
                _ => {
                    return Err(Error::unsupported(format!(
                        "the setting {name:?} is not supported"
                    )));
                }
            }
        }
        Ok(())
    }

    fn read_prompts(&mut self, settings: &ConfigMap) -> Result<()> {
        settings.expect("model_type", "SentenceTransformer".into())?;
        let prompts: BTreeMap<String, Option<String>> =
            settings.get("prompts")?.unwrap_or_default();
        self.prompts =
            prompts.into_iter().map(|(name, text)| (name, text.unwrap_or_default())).collect();
        self.default_prompt = settings.get("default_prompt_name")?;
        self.kept_size = settings.get("truncate_dim")?;
        ensure!(self.kept_size != Some(0), "`truncate_dim` cannot be 0");
        Ok(())
    }

    fn read_pooling(&mut self, settings: &ConfigMap) -> Result<()> {
        self.pools_prompt = settings.get("include_prompt")?.unwrap_or(true);
        let mut names: Vec<&str> = Vec::new();
        match settings.get::<Value>("pooling_mode")? {
            Some(Value::Array(_)) => names = settings.require("pooling_mode")?,
            Some(_) => names.push(settings.require("pooling_mode")?),
            None => {
                for (name, flag, _) in POOLINGS {
                    names.extend((settings.get(flag)? == Some(true)).then_some(name));
                }
            }
        }
        ensure!(
            names.len() <= POOLINGS.len(),
            "`pooling_mode` has more than {} modes",
            POOLINGS.len()
        );
        let find = |name: &&str| {
            let found = POOLINGS.iter().find(|(known, ..)| known == name);
            found
                .map(|&(.., pooling)| pooling)
                .ok_or_else(|| Error::unsupported(format!("the pooling {name:?} is not supported")))
        };
        if !names.is_empty() {
            self.poolings = names.iter().map(find).collect::<Result<_>>()?;
        }
        Ok(())
    }
}

/// The package's own classes have moved between its modules. Anyone else's keeps its whole name.
fn class_name(module: &SentenceModule) -> &str {
    let own = module.class.strip_prefix("sentence_transformers.");
    own.and_then(|path| path.rsplit('.').next()).unwrap_or(&module.class)
}
