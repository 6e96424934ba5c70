//! The kit itself: it passes what is right, and fails what is not.

mod calls;
mod honest;
mod planted;
mod reports;
mod shadow;

use isobit_backend_cpu as _;
use isobit_conformance::Suite;

#[test]
fn every_registered_kernel_passes_a_sample() {
    let report = Suite::new().seed(1).sample(true).run().unwrap();
    assert!(report.is_complete_pass(), "{report}");
}

#[test]
#[ignore = "it takes a minute; .ci/run runs it"]
fn every_registered_kernel_passes() {
    let report = Suite::new().seed(1).run().unwrap();
    assert!(report.is_complete_pass(), "{report}");
}
