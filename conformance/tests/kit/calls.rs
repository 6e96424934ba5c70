//! The calls of a user's graph.

use isobit_conformance::Report;
use isobit_core::{DType, Grade, Graph, Result};
use isobit_ops::Ops;

use crate::shadow::{Compute, Shadow, outcome, suite};

/// Decoding one token over a cache of 2,000.
fn decode_report(compute: Compute) -> Result<Report> {
    let mut g = Graph::new();
    let q = g.input("q", DType::F32, [2, 1, 4])?;
    let k = g.input("k", DType::F32, [1, 2000, 4])?;
    let v = g.input("v", DType::F32, [1, 2000, 4])?;
    let visible = g.input("visible", DType::I32, [1])?;
    let y = g.op("attention", &[q, k, v, visible], &isobit_core::Attrs::new())?;
    let y = g.neg(y)?;
    g.output("y", y)?;
    suite(&[Shadow::new("mine", "attention", Grade::Exact, compute)]).graph(&g).run()
}

#[test]
fn a_call_is_tried_at_the_positions_where_blocks_end() -> Result<()> {
    let honest = decode_report(|l| l.right())?;
    assert!(honest.is_complete_pass() && outcome(&honest, "mine").cases == 1, "{honest}");

    let faults: [(i32, Compute); 3] = [
        (768, |l| l.change::<i32>(3, |i, old| if old[i] == 768 { 767 } else { old[i] }).right()),
        (1025, |l| l.change::<i32>(3, |i, old| if old[i] == 1025 { 1024 } else { old[i] }).right()),
        (2000, |l| l.change::<i32>(3, |i, old| old[i].min(1999)).right()),
    ];
    for (position, fault) in faults {
        let report = decode_report(fault)?;
        let failure = outcome(&report, "mine").failure().unwrap_or_else(|| panic!("{report}"));
        assert_eq!(failure.inputs[3].values::<i32>()?, [position]);
        assert!(
            failure.replay.contains("--op attention --shape 2x1x4:f32 --shape 1x2000x4:f32"),
            "{failure}"
        );
    }
    Ok(())
}

#[test]
fn attention_is_tried_on_scores_with_a_sink() -> Result<()> {
    // It leaves out the last keys if each has a weight below 2^-32 and above the contract's cut.
    let report = decode_report(|l| {
        let score = |key: usize| {
            (0..4).map(|i| l.floats(0)[i] * l.floats(1)[4 * key + i]).sum::<f32>() / 2.0
        };
        let visible = l.inputs[3].values::<i32>().unwrap()[0] as usize;
        let is_faint = |key| (-33.0..-22.2).contains(&(score(key) - score(0)));
        if visible > 256 && (visible - 128..visible).all(is_faint) {
            l.change::<i32>(3, |i, old| old[i] - 128);
        }
        l.right()
    })?;
    assert!(
        outcome(&report, "mine").failure().unwrap().detail.starts_with("on sink-to-513 data"),
        "{report}"
    );
    Ok(())
}
