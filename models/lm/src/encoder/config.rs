//! An encoder's `config.json`, with the defaults of `transformers`, and the names of its tensors.

use isobit_core::{Error, Result, ensure};
use isobit_formats::ConfigMap;
use isobit_formats::folder::{self, Folder};

use crate::config::read_eps;

/// BERT and its relatives, which differ in their positions and in their tensors' names.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Family {
    Bert,
    /// Positions count on from the padding's id.
    Roberta,
    /// It has no token types.
    DistilBert,
    /// Positions are RoBERTa's, there are no token types, and attention has a bias for each relative distance.
    MpNet,
}

const FAMILIES: [(&str, Family); 6] = [
    ("bert", Family::Bert),
    ("roberta", Family::Roberta),
    ("xlm-roberta", Family::Roberta),
    ("camembert", Family::Roberta),
    ("distilbert", Family::DistilBert),
    ("mpnet", Family::MpNet),
];

pub(crate) fn is_encoder(model_type: &str) -> bool {
    FAMILIES.iter().any(|(name, _)| *name == model_type)
}

/// The names of one layer's tensors, without `.weight` or `.bias`.
pub(super) struct LayerNames {
    pub(super) qkv: [String; 3],
    pub(super) attention_output: String,
    pub(super) attention_norm: String,
    pub(super) up: String,
    pub(super) down: String,
    pub(super) output_norm: String,
}

impl Family {
    /// What every name starts with in a model that was saved with a head.
    pub(super) fn prefix(self) -> &'static str {
        match self {
            Self::Bert => "bert.",
            Self::Roberta => "roberta.",
            Self::DistilBert => "distilbert.",
            Self::MpNet => "mpnet.",
        }
    }

    pub(super) fn layer_names(self, layer: usize) -> LayerNames {
        #[rustfmt::skip]
        let (stack, parts) = match self {
            Self::Bert | Self::Roberta => ("encoder", [
                "attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense",
                "attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm",
            ]),
            Self::DistilBert => ("transformer", [
                "attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin",
                "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm",
            ]),
            Self::MpNet => ("encoder", [
                "attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o",
                "attention.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm",
            ]),
        };
        let [q, k, v, attention_output, attention_norm, up, down, output_norm] =
            parts.map(|part| format!("{stack}.layer.{layer}.{part}"));
        LayerNames { qkv: [q, k, v], attention_output, attention_norm, up, down, output_norm }
    }
}

pub(super) struct EncoderConfig {
    pub(super) family: Family,
    pub(super) vocab_size: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) layers: usize,
    pub(super) heads: usize,
    /// The rows of the table of positions.
    pub(super) positions: usize,
    /// The rows of the table of token types, if there is one.
    pub(super) token_types: Option<usize>,
    /// The id from which positions count on, if they do not start at 0.
    pub(super) padding_id: Option<u32>,
    pub(super) eps: f32,
    pub(super) has_tanh_gelu: bool,
}

impl EncoderConfig {
    pub(super) fn read(folder: &Folder) -> Result<Self> {
        let settings: ConfigMap = folder.json(folder::CONFIG)?;
        Self::of(&settings).map_err(|error| error.in_file(&folder.path(folder::CONFIG)))
    }

    fn of(settings: &ConfigMap) -> Result<Self> {
        let model_type: &str = settings.require("model_type")?;
        let Some(&(_, family)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
            let known = FAMILIES.map(|(name, _)| name).join(", ");
            return Err(Error::unsupported(format!(
                "`model_type` is {model_type:?}, but only {known} can embed"
            )));
        };
        settings.expect("position_embedding_type", "absolute".into())?;
        settings.expect("is_decoder", false.into())?;
        settings.expect("add_cross_attention", false.into())?;
        settings.expect("relative_attention_num_buckets", super::graph::RELATIVE_BUCKETS.into())?;
        for name in ["quantization_config", "auto_map"] {
            let is_absent = settings.get::<serde_json::Value>(name)?.is_none();
            if !is_absent {
                return Err(Error::unsupported(format!("`{name}` is not supported")));
            }
        }

        let is_distilled = family == Family::DistilBert;
        let name = |usual, distilled| if is_distilled { distilled } else { usual };
        let activation = name("hidden_act", "activation");
        let has_tanh_gelu =
            matches!(settings.get(activation)?, Some("gelu_new" | "gelu_pytorch_tanh"));
        if !has_tanh_gelu {
            settings.expect(activation, "gelu".into())?;
        }
        let default_vocab_size = match (family, model_type) {
            (Family::MpNet, _) => 30527,
            (_, "roberta") => 50265,
            _ => 30522,
        };
        let config = Self {
            family,
            vocab_size: settings.size("vocab_size", Some(default_vocab_size))?,
            hidden_size: settings.size(name("hidden_size", "dim"), Some(768))?,
            intermediate_size: settings
                .size(name("intermediate_size", "hidden_dim"), Some(3072))?,
            layers: settings.size(
                name("num_hidden_layers", "n_layers"),
                Some(if is_distilled { 6 } else { 12 }),
            )?,
            heads: settings.size(name("num_attention_heads", "n_heads"), Some(12))?,
            positions: settings.size("max_position_embeddings", Some(512))?,
            token_types: match family {
                Family::Bert | Family::Roberta => Some(settings.size("type_vocab_size", Some(2))?),
                Family::DistilBert | Family::MpNet => None,
            },
            padding_id: match family {
                Family::Roberta => Some(settings.get("pad_token_id")?.unwrap_or(1)),
                Family::MpNet => Some(1),
                Family::Bert | Family::DistilBert => None,
            },
            eps: if is_distilled { 1e-12 } else { read_eps(settings, "layer_norm_eps", 1e-12)? },
            has_tanh_gelu,
        };
        let Self { hidden_size, heads, .. } = config;
        ensure!(
            hidden_size.is_multiple_of(heads),
            "a width of {hidden_size} does not split into {heads} heads"
        );
        Ok(config)
    }

    /// The most tokens that have positions.
    pub(super) fn max_tokens(&self) -> usize {
        self.positions.saturating_sub(self.padding_id.map_or(0, |id| id as usize + 1))
    }

    pub(super) fn positions_of(&self, tokens: &[u32]) -> Vec<u32> {
        let Some(padding) = self.padding_id else { return (0..tokens.len() as u32).collect() };
        let mut last = padding;
        let position = |&id: &u32| {
            last += u32::from(id != padding);
            if id == padding { padding } else { last }
        };
        tokens.iter().map(position).collect()
    }
}
