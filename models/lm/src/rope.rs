//! The RoPE settings of `config.json`.

use isobit_core::{Error, Result};
use isobit_formats::ConfigMap;
use isobit_ops::host::RopeTable;
use serde_json::Value;

const DEFAULT_THETA: f32 = 10_000.0;
const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

/// Older files have `rope_theta` and `rope_scaling`. Newer ones put both in `rope_parameters`.
pub(crate) fn read(
    settings: &ConfigMap,
    head_dim: usize,
    max_positions: usize,
) -> Result<RopeTable> {
    let scaling =
        settings.get::<ConfigMap>("rope_scaling")?.filter(|scaling| !scaling.0.is_empty());
    let mut rope = scaling.or(settings.get("rope_parameters")?).unwrap_or_default();
    if let Some((kind, _)) = rope.0.iter().find(|(_, value)| value.is_object()) {
        return Err(Error::unsupported(format!(
            "RoPE settings for each kind of layer, such as `{kind}`, are not supported"
        )));
    }
    if let Some(original) = settings.get::<Value>(ORIGINAL_LENGTH)? {
        rope.0.insert(ORIGINAL_LENGTH.into(), original);
    }
    settings.expect("partial_rotary_factor", 1.into())?;
    rope.expect("partial_rotary_factor", 1.into())?;
    let theta = rope.get("rope_theta")?.or(settings.get("rope_theta")?).unwrap_or(DEFAULT_THETA);
    let table = RopeTable::new(head_dim, theta)?;
    match rope.get("rope_type")?.or(rope.get("type")?) {
        None if rope.0.contains_key("factor") => {
            Err(Error::invalid("the RoPE settings have a `factor` but no `rope_type`"))
        }
        // Dynamic scaling starts only past `max_position_embeddings`, where no context reaches.
        None | Some("default" | "dynamic") => Ok(table),
        Some("linear") => table.scaled_linearly(rope.require("factor")?),
        Some("llama3") => table.scaled_as_llama3(
            rope.require("factor")?,
            rope.require("low_freq_factor")?,
            rope.require("high_freq_factor")?,
            rope.size(ORIGINAL_LENGTH, Some(max_positions))?,
        ),
        // With one list for every length and no scaling of attention, this is just a divisor for each frequency.
        Some("longrope")
            if rope.get("attention_factor")? == Some(1.0)
                && rope.0.get("short_factor") == rope.0.get("long_factor") =>
        {
            table.scaled_each(&rope.require::<Vec<f32>>("short_factor")?)
        }
        Some(other) => Err(Error::unsupported(format!(
            "RoPE type `{other}` is not supported; default, linear, dynamic and llama3 are"
        ))),
    }
}

/// How the first release misread settings that are given in two places, if it did.
pub(crate) fn misreading(settings: &ConfigMap) -> Option<&'static str> {
    let outer = |name: &str| settings.0.get(name)?.as_f64();
    let inner = |object: &str, name: &str| settings.0.get(object)?[name].as_f64();

    let scaling = settings.0.get("rope_scaling").and_then(Value::as_object);
    if scaling.is_some_and(|scaling| !scaling.is_empty())
        && inner("rope_scaling", "rope_theta").is_none()
        && let Some(theta) = inner("rope_parameters", "rope_theta")
        && theta != outer("rope_theta").unwrap_or(DEFAULT_THETA.into())
    {
        return Some("took `rope_theta` from the `rope_parameters` that `rope_scaling` replaces");
    }
    let inner_length =
        inner("rope_scaling", ORIGINAL_LENGTH).or(inner("rope_parameters", ORIGINAL_LENGTH))?;
    if inner_length != outer(ORIGINAL_LENGTH)? {
        return Some("passed over the outer `original_max_position_embeddings`");
    }
    None
}
