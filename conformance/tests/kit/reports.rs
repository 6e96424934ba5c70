//! What a failure says, and what counts as a pass.

use std::sync::Arc;

use isobit_conformance::Suite;
use isobit_core::{
    Backend, DeviceOptions, Driver, Error, ErrorKind, Grade, Reason, Registry, Result,
};

use crate::shadow::{Shadow, outcome, suite};

fn wrong_from_37(name: &str) -> Shadow {
    Shadow::new(name, "neg", Grade::Exact, |l| {
        l.right().iter().enumerate().map(|(i, &y)| if i == 36 { y.next_up() } else { y }).collect()
    })
}

#[test]
fn a_failure_shrinks_and_shows_the_element_and_replays() {
    let suite = suite(&[wrong_from_37("faulty")]).seed(4);
    let report = suite.run().unwrap();
    let failure = outcome(&report, "faulty").failure().unwrap();
    assert_eq!(
        failure.replay,
        "isobit conform --backend cpu --isa scalar --threads 2 --kernel cpu/faulty --seed 4 --case neg/f32/37/ordinary"
    );

    let right = -failure.inputs[0].values::<f32>().unwrap()[36];
    let (got, expected) = (
        format!("{:?} ({:#010x})", right.next_up(), right.next_up().to_bits()),
        format!("{right:?} ({:#010x})", right.to_bits()),
    );
    assert_eq!(failure.detail, format!("output 0 at [36] is {got}, not {expected}, 1 ULP apart"));

    let replayed = suite.case(&failure.case).run().unwrap();
    assert_eq!(outcome(&replayed, "faulty").failure().unwrap().detail, failure.detail);
}

#[test]
fn names_from_plug_ins_stay_text() {
    let name = "<script>alert(\"&'\x1b[2J\")</script>]]>";
    let report = suite(&[wrong_from_37(name)]).run().unwrap();
    let (junit, html) = (report.to_junit().unwrap(), report.to_html().unwrap());
    let document = roxmltree::Document::parse(&junit).unwrap();
    let failure = document.descendants().find(|node| node.has_tag_name("failure")).unwrap();
    assert_eq!(
        failure.parent().unwrap().attribute("name").unwrap(),
        name.replace('\x1b', "\u{fffd}")
    );
    assert_eq!(document.root_element().attribute("failures"), Some("1"));
    assert!(html.contains("&lt;script&gt;") && !html.contains("<script"));
    assert!(!report.to_string().contains('\x1b'));
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&report.to_json()).unwrap()["results"][0]["name"],
        name
    );
}

#[test]
fn a_kernel_that_no_case_reaches_fails() {
    let report = suite(&[Shadow { takes: |_| false, ..wrong_from_37("picky") }]).run().unwrap();
    assert_eq!(
        outcome(&report, "picky").failure().unwrap().detail,
        "no case reaches it: not this call; if it is for particular shapes, give them with --shape or --model"
    );
}

/// A backend with no kernels, or with no device.
struct Bare(&'static str);

impl Backend for Bare {
    fn name(&self) -> &str {
        self.0
    }

    fn open(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        match self.0 {
            "absent" => Err(Error::new(ErrorKind::Unavailable, "no driver is installed")),
            _ => Registry::linked()?.backend("reference")?.open(options),
        }
    }
}

/// The `cpu` backend, but it fails its self-test.
struct Spoiled;

impl Backend for Spoiled {
    fn name(&self) -> &str {
        "cpu"
    }

    fn open(&self, _: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        Err(Error::new(ErrorKind::Unavailable, "it gives wrong bits")
            .with_reason(Reason::WrongResults))
    }

    fn open_untested(&self, options: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        Registry::linked()?.backend("cpu")?.open(options)
    }
}

#[test]
fn a_device_that_fails_its_self_test_is_a_failure_and_its_kernels_are_checked() -> Result<()> {
    let linked = Registry::linked()?;
    let mut registry = Registry::default();
    registry.add_backend(linked.backend("reference")?)?;
    registry.add_backend(&Spoiled)?;
    for op in linked.ops() {
        registry.add_op(op)?;
    }
    for &kernel in linked.kernels().iter().filter(|kernel| kernel.op() == "neg") {
        // The reference has brought some of its own.
        registry.add_kernel(kernel).ok();
    }
    registry.add_kernel(Box::leak(Box::new(wrong_from_37("faulty"))))?;

    let report = Suite::new()
        .registry(registry)
        .kernel("cpu/neg")
        .kernel("cpu/faulty")
        .sample(true)
        .run()?;
    assert_eq!(outcome(&report, "self-test").failure().unwrap().detail, "cpu: it gives wrong bits");
    assert!(
        outcome(&report, "faulty").failure().is_some() && outcome(&report, "neg").cases > 0,
        "{report}"
    );
    assert_eq!((report.passed(), report.failed(), report.skipped()), (1, 2, 0));
    Ok(())
}

#[test]
fn a_backend_that_supports_nothing_or_is_absent_is_not_a_pass() -> Result<()> {
    let mut registry = Registry::linked()?.clone();
    registry.add_backend(&Bare("empty")).and_then(|()| registry.add_backend(&Bare("absent")))?;
    let suite = Suite::new().registry(registry);

    let one_op = suite.clone().backend("empty").op("matmul").run()?;
    assert!(
        !one_op.is_pass()
            && one_op.to_string().contains("skipped matmul (coverage) on empty: no kernel takes"),
        "{one_op}"
    );
    let whole = suite.clone().backend("empty").run()?;
    assert!(
        !whole.is_pass() && whole.to_string().contains("the backend has no kernels"),
        "{whole}"
    );

    assert_eq!(suite.clone().backend("absent").run().unwrap_err().kind(), ErrorKind::Unavailable);
    assert!(
        suite
            .op("neg")
            .run()?
            .to_string()
            .contains("skipped device on absent: absent: no driver is installed")
    );
    Ok(())
}
