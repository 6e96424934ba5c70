//! Costs, traces and recordings.

use isobit::energy::{Detail, EnergyModel, Joules, MeterOptions, Source};
use isobit::{DType, Device, Graph, Instance, Ops, Tensor};

use crate::{cpu, uniform};

fn unmetered(model: &str) -> Device {
    let (device, model) = (cpu(), EnergyModel::from_json(model).unwrap());
    device.open_meter(&MeterOptions::new().powercap("no such folder").model(model)).unwrap();
    device
}

/// 2 × 8 × 16 × 32 operations of `matmul`, and then a softmax.
fn layer(device: &Device) -> Instance {
    let mut g = Graph::new();
    let (x, w) =
        (g.input("x", DType::F32, [8, 16]).unwrap(), g.constant(uniform(1, &[32, 16], 1.0)));
    let y = g.linear(x, w).and_then(|y| g.softmax(y, -1)).unwrap();
    g.output("y", y).unwrap();
    let mut instance = device.compile(&g).unwrap().instance().unwrap();
    instance.set("x", &uniform(0, &[8, 16], 1.0)).unwrap();
    instance
}

#[test]
fn a_traces_joules_follow_each_kernels_work_and_add_up() {
    let only_operations = r#"{"cpu": {"idle_watts": 0, "busy_watts": 0, "picojoules_per_operation": 1e6, "picojoules_per_byte": 0}}"#;
    let trace = layer(&unmetered(only_operations)).step_traced().unwrap();
    let microjoules = |joules: Joules| ((1e6 * joules.value()).round(), joules.source());
    let of = |op: &str| microjoules(trace.ops.iter().find(|row| row.op == op).unwrap().joules);
    assert_eq!(
        [of("matmul"), of("softmax")],
        [(8192.0, Source::Estimated), (256.0, Source::Estimated)]
    );
    assert_eq!(microjoules(trace.energy.total), (8448.0, Source::Estimated));

    let trace = layer(&unmetered("{}")).step_traced().unwrap();
    let sum: Joules = trace.ops.iter().map(|op| op.joules).sum();
    assert!((sum.value() / trace.energy.total.value() - 1.0).abs() < 1e-12, "{trace}");
}

#[test]
fn the_cost_of_a_cache_is_that_of_the_part_in_use() {
    let mut g = Graph::new();
    let [q, new] = ["q", "new"].map(|name| g.input(name, DType::F32, [1, 4]).unwrap());
    let (position, visible) = (
        g.input("position", DType::I32, []).unwrap(),
        g.input("visible", DType::I32, [1]).unwrap(),
    );
    let cache = g.state("cache", DType::F32, [1000, 4]).unwrap();
    let written = g.write(cache, new, position, 0).unwrap();
    g.assign(cache, written).unwrap();
    let y = g
        .apply_named("attention", &[q, written, written, visible], &isobit::Attrs::new())
        .unwrap()[0];
    g.output("y", y).unwrap();
    let mut instance = cpu().compile(&g).unwrap().instance().unwrap();
    for keys in [10, 1000] {
        instance.set("visible", &Tensor::new([1], &[keys]).unwrap()).unwrap();
        let (cost, keys) = (instance.cost().unwrap(), f64::from(keys));
        assert_eq!(cost.operations, 4.0 + 16.0 * keys);
        assert!((cost.bytes - 32.0 * (keys + 1.0)).abs() < 40.0, "{cost:?}");
    }
}

#[test]
fn recordings_overlap_and_see_only_their_own_device_and_time() {
    let device = unmetered("{}");
    let (mut instance, mut elsewhere) = (layer(&device), layer(&cpu()));
    instance.step().unwrap();
    let unrecorded = instance.outputs().unwrap();
    let outer = device.record(Detail::Totals).unwrap();
    instance.step().unwrap();
    let inner = device.record(Detail::Ops).unwrap();
    instance.step().and(elsewhere.step()).and(instance.step_traced()).unwrap();
    let (inner, outer) = (inner.finish(), outer.finish());
    assert_eq!((inner.steps, inner.ops.len(), outer.steps, outer.ops.len()), (2, 3, 3, 0));
    assert_eq!(outer.energy.activity.cost, instance.cost().unwrap() * 3.0);
    assert_eq!(instance.outputs().unwrap(), unrecorded);
}

#[test]
fn slices_of_a_timeline_nest_on_each_track_though_threads_overlap() {
    let device = unmetered("{}");
    let recording = device.record(Detail::Timeline).unwrap();
    std::thread::scope(|scope| {
        for mut instance in [layer(&device), layer(&device)] {
            scope.spawn(move || (0..200).for_each(|_| instance.step().unwrap()));
        }
    });
    let mut text = Vec::new();
    recording.finish().write_timeline(&mut text).unwrap();
    let timeline: serde_json::Value = serde_json::from_slice(&text).unwrap();
    let slices =
        timeline["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    let (mut ends, mut count) = (std::collections::HashMap::new(), 0);
    for slice in slices.skip(1) {
        let [start, length] = ["ts", "dur"].map(|key| (1e3 * slice[key].as_f64().unwrap()).round());
        let step_end = ends.entry(slice["tid"].as_u64()).or_insert(0.0);
        if slice["name"] == "step" {
            assert!(start >= std::mem::replace(step_end, start + length), "{slice}");
        }
        assert!(start + length <= *step_end && slice["args"]["source"] == "estimated", "{slice}");
        count += 1;
    }
    assert_eq!(count, 400 * 3);
}
