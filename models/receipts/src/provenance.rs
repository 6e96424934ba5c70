//! Which model, release and plug-ins a receipt says that it was made with.

use std::collections::BTreeMap;

use isobit_core::{Hasher, Result, ensure};
use isobit_lm::{AdapterFiles, ModelFiles, OriginKind, PluginLog};
use serde::{Deserialize, Serialize};

use crate::escape::quote_name;

/// A receipt's `model`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ModelRecord {
    /// From format 2. The other fields imply it, but a reader should not have to work it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) origin: Option<OriginKind>,
    name: String,
    revision: Option<String>,
    files: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) adapter: Option<AdapterFiles>,
}

impl ModelRecord {
    pub(crate) fn of(model: &ModelFiles) -> Self {
        let ModelFiles { name, revision, files, adapter } = model.clone();
        Self { origin: Some(model.origin()), name, revision, files, adapter }
    }

    pub(crate) fn to_files(&self) -> ModelFiles {
        let Self { name, revision, files, adapter, .. } = self.clone();
        ModelFiles { name, revision, files, adapter }
    }

    /// An error if `origin` says one thing and the other fields another.
    pub(crate) fn check_origin(&self) -> Result<()> {
        let implied = self.to_files().origin();
        if let Some(origin) = self.origin {
            ensure!(
                origin == implied,
                "its model's `origin` is `{}`, but its `revision` and `files` are those of `{}`",
                origin.name(),
                implied.name()
            );
        }
        Ok(())
    }
}

/// What a receipt claims of its own making. Format 1 has only the model.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Provenance {
    pub(crate) release: Option<String>,
    pub(crate) model: ModelRecord,
    pub(crate) plugins: Option<PluginLog>,
}

impl Provenance {
    /// Writes what format 2 adds to the input's hash in both kinds of receipt. It writes nothing for format 1.
    pub(crate) fn write_to(&self, hasher: &mut Hasher) {
        let (Some(release), Some(plugins)) = (&self.release, &self.plugins) else { return };
        hasher.text(release);
        hasher.text(&self.model.name);
        hasher.text(self.model.revision.as_deref().unwrap_or_default());
        hasher.number(plugins.0.len() as u64);
        for plugin in &plugins.0 {
            hasher.text(&plugin.name).text(&plugin.hash).number(plugin.kernels.len() as u64);
            for kernel in &plugin.kernels {
                hasher.text(kernel);
            }
        }
        if let Some(adapter) = &self.model.adapter {
            hasher.text("adapter").text(&adapter.name);
        }
    }

    /// A clause on the release and the plug-ins, if the format has them.
    pub(crate) fn describe_maker(&self) -> Option<String> {
        let release = quote_name(self.release.as_ref()?);
        Some(format!("isobit {release} made it, with {}", describe_plugins(self.plugins.as_ref()?)))
    }
}

/// A phrase that says where a model is from.
pub(crate) fn describe_origin(model: &ModelFiles) -> String {
    let name = quote_name(&model.name);
    match &model.revision {
        Some(commit) => format!("the hub's {name} at commit {}", quote_name(commit)),
        None if model.origin() == OriginKind::Seeded => format!("the seeded model {name}"),
        None => format!("the local path {name}"),
    }
}

/// A phrase that names each plug-in, with its file's hash and its kernels.
pub(crate) fn describe_plugins(plugins: &PluginLog) -> String {
    if plugins.0.is_empty() {
        return "no plug-in".into();
    }
    let mut phrases = Vec::new();
    for plugin in &plugins.0 {
        let kernels: Vec<String> = plugin.kernels.iter().map(|id| quote_name(id)).collect();
        phrases.push(format!(
            "the plug-in {} (hash {}, kernels [{}])",
            quote_name(&plugin.name),
            quote_name(&plugin.hash),
            kernels.join(", ")
        ));
    }
    phrases.join(" and ")
}
