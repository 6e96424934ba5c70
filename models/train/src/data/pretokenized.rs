//! Records that hold token ids, with the label and mask columns of `transformers` and TRL.

use isobit_core::{Error, Result, ensure};
use isobit_formats::json::{Json, Object};

use super::record::take_list;

/// The columns whose zeros mark tokens that are not scored.
pub(super) const LOSS_MASKS: [&str; 4] =
    ["completion_mask", "assistant_masks", "assistant_mask", "loss_mask"];
/// PyTorch's `ignore_index`: the label of a token that is not scored.
const IGNORE_INDEX: i64 = -100;

pub(super) struct MaskedToken {
    pub(super) id: u32,
    pub(super) is_scored: bool,
}

/// Takes the ids that `attention_mask` does not hide. A token is scored if `labels` and every loss mask allow it.
pub(super) fn take_tokens(fields: &mut Object) -> Result<Vec<MaskedToken>> {
    let mut tokens = Vec::new();
    for entry in take_list(fields, "input_ids")? {
        let Some(Ok(id)) = entry.as_whole().map(u32::try_from) else {
            return Err(Error::invalid("`input_ids` must be a list of token ids"));
        };
        tokens.push(MaskedToken { id, is_scored: true });
    }
    let len = tokens.len();

    if let Some(labels) = take_column(fields, "labels", len)? {
        for (token, label) in tokens.iter_mut().zip(labels) {
            token.is_scored = label.as_whole() != Some(IGNORE_INDEX);
            ensure!(
                !token.is_scored || label.as_whole() == Some(token.id.into()),
                "each of `labels` must be {IGNORE_INDEX} or the id at its place in `input_ids`, not shifted"
            );
        }
    }
    for name in LOSS_MASKS {
        for (token, allows) in tokens.iter_mut().zip(take_mask(fields, name, len)?) {
            token.is_scored &= allows;
        }
    }
    let mut is_visible = take_mask(fields, "attention_mask", len)?.into_iter();
    tokens.retain(|_| is_visible.next() == Some(true));
    Ok(tokens)
}

/// Takes an optional list that has an entry for each of `len` ids.
fn take_column(fields: &mut Object, name: &str, len: usize) -> Result<Option<Vec<Json>>> {
    if fields.get(name).is_none() {
        return Ok(None);
    }
    let entries = take_list(fields, name)?;
    ensure!(
        entries.len() == len,
        "`{name}` has {} entries, but `input_ids` has {len}",
        entries.len()
    );
    Ok(Some(entries))
}

/// Takes a column of zeros and ones. A missing column is all ones.
fn take_mask(fields: &mut Object, name: &str, len: usize) -> Result<Vec<bool>> {
    let Some(entries) = take_column(fields, name, len)? else { return Ok(vec![true; len]) };
    let mask: Option<Vec<bool>> = entries.iter().map(Json::as_flag).collect();
    mask.ok_or_else(|| Error::unsupported(format!("each entry of `{name}` must be 0 or 1")))
}
