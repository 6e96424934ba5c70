//! The kit itself: it passes what is right, and fails what is not.

mod honest;
mod planted;
mod reports;
mod shadow;

use isobit_backend_cpu as _;
use isobit_conformance::Suite;

#[test]
fn every_registered_kernel_passes() {
    let report = Suite::new().seed(1).run().unwrap();
    assert!(report.is_pass(), "{report}");
    // Only an instruction set that this processor lacks may be skipped.
    let is_skipped = |outcome: &&isobit_conformance::Outcome| {
        matches!(outcome.status, isobit_conformance::Status::Skipped(_))
    };
    assert!(
        report.outcomes().iter().filter(is_skipped).all(|outcome| outcome.name == "device"),
        "{report}"
    );
}
