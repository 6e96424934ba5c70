//! What the verdict says of any receipt that holds: its model, and what no replay can show.

use isobit_lm::{AdapterFiles, ModelFiles, OriginKind, PluginLog};

use crate::Receipt;
use crate::escape::quote_name;
use crate::provenance::{ModelRecord, describe_origin};
use crate::receipt::Record;
use crate::scope::Scope;

/// `found` is the model that was loaded, which has the `recorded` files.
pub(crate) fn model(
    recorded: &ModelFiles,
    found: &ModelFiles,
    is_receipts_choice: bool,
    scope: &mut Scope,
) {
    let is_main =
        found.revision.is_some() && found.revision == isobit_hub::cached_main(&found.name);
    let branch = if is_main { ", which is `main` in the cache" } else { "" };
    let chooser = if is_receipts_choice { "named by the receipt" } else { "as given" };
    scope.row("model", format!("{}{branch} ({chooser})", describe_origin(found)));
    for (name, hash) in &recorded.files {
        scope.row("model file", format!("{hash} {}", quote_name(name)));
    }
    scope.field("model", ModelRecord::of(found));

    let claim = format!("the receipt names {}", describe_origin(recorded));
    match found.origin() {
        OriginKind::Path => {
            let tag = if recorded.files.contains_key("model.gguf") { ":TAG" } else { "" };
            let remedy = if recorded.files.contains_key("model.onnx") {
                "--model FILE.onnx compares it with your own copy, and b3sum gives the same hashes"
                    .into()
            } else {
                format!("--model hf://OWNER/NAME{tag} compares it with the hub's")
            };
            scope.omit(
                "origin",
                format!("which model this is: {claim}, and a path can hold any. {remedy}"),
            );
            scope.caveat("the model is from a path, and its origin was not checked");
        }
        OriginKind::Hub if !recorded.is_from_same_place(found) => {
            scope.omit("origin", format!("the receipt's own source of the same files: {claim}"));
        }
        OriginKind::Hub if is_receipts_choice && !is_main => {
            let main = isobit_hub::hub_name(&found.name, "main");
            let detail = format!(
                "whether the owner published that commit, since the hub also serves anyone's pull requests. \
                 --model {main} compares it with the main branch"
            );
            scope.omit("commit", detail);
            scope.caveat("the model's commit is not known to be its owner's");
        }
        OriginKind::Hub | OriginKind::Seeded => {}
    }
    let unlisted = recorded.unlisted(found).join(", ");
    if !unlisted.is_empty() {
        scope.omit(
            "model_files",
            format!("files of the model that the receipt does not list: {unlisted}"),
        );
    }
}

/// `found` is the adapter that was loaded, which has the `recorded` files.
pub(crate) fn adapter(
    recorded: &AdapterFiles,
    found: &AdapterFiles,
    is_given: bool,
    scope: &mut Scope,
) {
    let chooser = if is_given { "as given" } else { "named by the receipt" };
    let mut line = format!("the local path {} ({chooser})", quote_name(&found.name));
    if recorded.name != found.name {
        line += &format!(", which the receipt calls {}", quote_name(&recorded.name));
    }
    scope.row("adapter", line);
    for (name, hash) in &found.files {
        scope.row("adapter file", format!("{hash} {}", quote_name(name)));
    }
    if !is_given {
        let detail = "which adapter this is: a path can hold any, and an adapter can make a model say anything. \
                      --lora-adapter compares it with your own copy";
        scope.omit("adapter", detail);
        scope.caveat("the model has an adapter that the receipt chose");
    }
}

/// `plugins` are those of the replay.
pub(crate) fn limits(receipt: &Receipt, plugins: &PluginLog, scope: &mut Scope) {
    if !plugins.0.is_empty() {
        let mut makers = receipt.provenance.plugins.iter().flat_map(|log| &log.0);
        let is_shared = makers.any(|maker| plugins.0.iter().any(|own| own.hash == maker.hash));
        let which = if is_shared { "the plug-in that made it" } else { "a plug-in" };
        scope.caveat(format!("it was recomputed with {which}"));
        let detail = "whether the built-in kernels agree: a faulty plug-in can repeat its fault. \
                      Verify without --plugin";
        scope.omit("plugins", detail);
    }

    if receipt.format() == 1 {
        let own = match receipt.record {
            Record::Generation(_) | Record::Onnx(_) => "the request",
            Record::Training(_) => {
                "the data's own bytes, so text that is never scored may differ; checkpoints; the finished model's files"
            }
        };
        scope.omit(
            "format",
            format!("what format 1 cannot show: the release and plug-ins that made it; {own}"),
        );
        scope.caveat("it has format 1, which shows less");
    } else if receipt.may_be_from_first_release() {
        let detail =
            "the receipt lists no finished files, as for a run that the first release began";
        scope.omit("format", detail);
    }

    let mut author = String::from("who made the receipt, when, or how: it is not signed");
    if let Some(maker) = receipt.provenance.describe_maker() {
        author += &format!(". It says that {maker}");
    }
    scope.omit("author", author);
}
