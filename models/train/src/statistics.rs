//! What a step measures of each group of parameters, on the device.

use std::collections::BTreeMap;

use isobit_core::{Graph, Result, Value};
use isobit_lm::parameter_group;
use isobit_ops::Ops;
use isobit_runtime::Instance;

use crate::graph::read_scalar;

/// Statistics of one group of parameters. Gradients are taken before clipping.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GroupStatistics {
    /// `attention`, `embedding`, `feed_forward`, `head` or `norm`.
    pub group: String,
    /// The 99th percentile of the weights' magnitudes, before the update.
    pub weights_p99: f32,
    /// The 99th percentile of the magnitudes of each of the optimiser's moments, after the update.
    pub moments_p99: Vec<f32>,
    /// `|Σ w·g| / Σ w²`. See [`Ops::alignment`].
    pub alignment: f32,
    /// `mean|g| / mean|w| × (1 - H / ln K)`. See [`Ops::l1_rate`].
    pub l1_rate: f32,
}

/// The indices of each group's parameters, by the group's name. Each statistic is an output named `GROUP.STATISTIC`.
pub(crate) struct ParameterGroups(BTreeMap<&'static str, Vec<usize>>);

impl ParameterGroups {
    pub(crate) fn new(parameter_names: &[String]) -> Self {
        let mut groups = BTreeMap::<_, Vec<usize>>::new();
        for (index, name) in parameter_names.iter().enumerate() {
            groups.entry(parameter_group(name)).or_default().push(index);
        }
        Self(groups)
    }

    /// Adds the statistics of the weights and their gradients to a graph.
    pub(crate) fn measure_weights(
        &self,
        g: &mut Graph,
        weights: &[Value],
        gradients: &[Value],
    ) -> Result<()> {
        g.set_label("statistics");
        for (group, members) in &self.0 {
            let group_weights: Vec<_> = members.iter().map(|&i| weights[i]).collect();
            let pairs: Vec<_> = members.iter().map(|&i| [weights[i], gradients[i]]).collect();
            let p99 = g.quantile(&group_weights, 0.99)?;
            let alignment = g.alignment(&pairs)?;
            let l1_rate = g.l1_rate(&pairs)?;
            g.output(&format!("{group}.weights"), p99)?;
            g.output(&format!("{group}.alignment"), alignment)?;
            g.output(&format!("{group}.l1"), l1_rate)?;
        }
        Ok(())
    }

    /// Adds the statistics of the optimiser's moments to a graph. `moments` is indexed by parameter, then by moment.
    pub(crate) fn measure_moments(&self, g: &mut Graph, moments: &[Vec<Value>]) -> Result<()> {
        g.set_label("statistics");
        let moment_count = moments.first().map_or(0, Vec::len);
        for (group, members) in &self.0 {
            let group_moments: Vec<_> = members.iter().map(|&i| &moments[i]).collect();
            // Plain SGD has no moments, and a concatenation needs at least one operand.
            let mut percentiles = vec![g.full(&[0], 0.0)?];
            for moment in 0..moment_count {
                let tensors: Vec<_> = group_moments.iter().map(|member| member[moment]).collect();
                let p99 = g.quantile(&tensors, 0.99)?;
                percentiles.push(g.reshape(p99, &[1])?);
            }
            let percentiles = g.concat(&percentiles, 0)?;
            g.output(&format!("{group}.moments"), percentiles)?;
        }
        Ok(())
    }

    /// Reads the statistics of the step that has just run.
    pub(crate) fn read(&self, instance: &Instance) -> Result<Vec<GroupStatistics>> {
        let mut statistics = Vec::new();
        for group in self.0.keys() {
            statistics.push(GroupStatistics {
                group: group.to_string(),
                weights_p99: read_scalar(instance, &format!("{group}.weights"))?,
                moments_p99: instance.get(&format!("{group}.moments"))?.values()?.to_vec(),
                alignment: read_scalar(instance, &format!("{group}.alignment"))?,
                l1_rate: read_scalar(instance, &format!("{group}.l1"))?,
            });
        }
        Ok(statistics)
    }
}
