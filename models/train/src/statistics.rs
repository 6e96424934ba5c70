//! What a step measures of each group of parameters, on the device.

use std::collections::BTreeMap;

use isobit_core::{Graph, Result, Value};
use isobit_lm::parameter_group;
use isobit_ops::Ops;
use isobit_runtime::Instance;

use crate::single;

/// Statistics of one group of parameters. Gradients are taken before clipping.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GroupStatistics {
    /// `attention`, `embedding`, `feed_forward`, `head` or `norm`.
    pub group: String,
    /// The 99th percentile of the weights' sizes, before the update.
    pub weights_p99: f32,
    /// The same for each of the optimiser's moments, after it.
    pub moments_p99: Vec<f32>,
    /// `|Σ w·g| / Σ w²`.
    pub alignment: f32,
    /// `mean|g| / mean|w| × (1 - H / ln K)`. See [`Ops::l1_rate`].
    pub l1_rate: f32,
}

/// Each group's parameters, by number.
pub(crate) type Groups = BTreeMap<&'static str, Vec<usize>>;

pub(crate) fn groups(names: &[String]) -> Groups {
    let mut groups = Groups::new();
    names
        .iter()
        .enumerate()
        .for_each(|(i, name)| groups.entry(parameter_group(name)).or_default().push(i));
    groups
}

pub(crate) fn before_update(
    g: &mut Graph,
    groups: &Groups,
    weights: &[Value],
    gradients: &[Value],
) -> Result<()> {
    g.set_label("statistics");
    for (group, members) in groups {
        let pairs: Vec<_> = members.iter().map(|&i| [weights[i], gradients[i]]).collect();
        let own: Vec<_> = members.iter().map(|&i| weights[i]).collect();
        let found = [
            ("weights", g.quantile(&own, 0.99)?),
            ("alignment", g.alignment(&pairs)?),
            ("l1", g.l1_rate(&pairs)?),
        ];
        found
            .into_iter()
            .try_for_each(|(name, value)| g.output(&format!("{group}.{name}"), value))?;
    }
    Ok(())
}

pub(crate) fn after_update(g: &mut Graph, groups: &Groups, moments: &[Vec<Value>]) -> Result<()> {
    g.set_label("statistics");
    for (group, members) in groups {
        let mut found = vec![g.full(&[0], 0.0)?];
        let across_members =
            |moment| members.iter().map(|&i| moments[i][moment]).collect::<Vec<Value>>();
        for tensors in (0..moments.first().map_or(0, Vec::len)).map(across_members) {
            let p99 = g.quantile(&tensors, 0.99)?;
            found.push(g.reshape(p99, &[1])?);
        }
        let found = g.concat(&found, 0)?;
        g.output(&format!("{group}.moments"), found)?;
    }
    Ok(())
}

pub(crate) fn read(step: &Instance, groups: &Groups) -> Result<Vec<GroupStatistics>> {
    let read = |group: &&str| {
        Ok(GroupStatistics {
            group: group.to_string(),
            weights_p99: single(step, &format!("{group}.weights"))?,
            moments_p99: step.get(&format!("{group}.moments"))?.values()?.to_vec(),
            alignment: single(step, &format!("{group}.alignment"))?,
            l1_rate: single(step, &format!("{group}.l1"))?,
        })
    };
    groups.keys().map(read).collect()
}
