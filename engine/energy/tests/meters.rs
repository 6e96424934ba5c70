//! The meters, on files that stand in for the system's.
#![cfg(unix)]

use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::Duration;

use isobit_core::{Cost, DeviceInfo, EnergyCounter, Hardware, Result};
use isobit_energy::Source::{Estimated, Measured};
use isobit_energy::{Activity, Energy, EnergyModel, Meter, MeterOptions, Part, Processor};

const RANGE: u64 = 262_143_328_850;
const PACKAGE: &str = "intel-rapl:0";

struct Tree(tempfile::TempDir);

/// Calls `tick` again and again until the meter has found its periods.
fn calibrated(meter: Meter, mut tick: impl FnMut(u64) + Send) -> Meter {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for count in (1..).take_while(|_| !done.load(Relaxed)) {
                tick(count);
                sleep(Duration::from_micros(300));
            }
        });
        meter.status();
        done.store(true, Relaxed);
    });
    meter
}

/// The energy of a window that is long enough, in which `change` happens.
fn during(meter: &Meter, change: impl FnOnce()) -> Energy {
    let window = meter.start();
    change();
    sleep(meter.shortest_window());
    window.energy(Activity::default())
}

fn figures(parts: &[Part]) -> Vec<(&str, f64)> {
    parts.iter().map(|part| (part.name.as_str(), part.joules.value())).collect()
}

fn expect_unavailable(energy: &Energy, words: &str) {
    let reason = energy.parts[0].unavailable.as_deref().unwrap_or_default();
    assert!(reason.contains(words), "{energy}");
    assert!(energy.total.source() == Estimated && energy.total.value() > 0.0, "{energy}");
}

impl Tree {
    fn new(zones: &[(&str, &str)], range: Option<u64>) -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        for (id, name) in zones {
            std::fs::create_dir_all(tree.file(id, "")).unwrap();
            std::fs::write(tree.file(id, "name"), format!("{name}\n")).unwrap();
            range.inspect(|range| {
                std::fs::write(tree.file(id, "max_energy_range_uj"), format!("{range}\n")).unwrap()
            });
            tree.set(id, 0);
        }
        tree
    }

    fn package(range: Option<u64>) -> Self {
        Self::new(&[(PACKAGE, "package-0")], range)
    }

    fn file(&self, id: &str, name: &str) -> PathBuf {
        self.0.path().join(id).join(name)
    }

    fn set(&self, id: &str, microjoules: impl std::fmt::Display) {
        std::fs::write(self.file(id, "next"), format!("{microjoules}\n")).unwrap();
        std::fs::rename(self.file(id, "next"), self.file(id, "energy_uj")).unwrap();
    }

    fn open(&self, device: &DeviceInfo) -> Meter {
        Meter::open(
            device,
            &MeterOptions::new().powercap(self.0.path()).model(EnergyModel::default()),
        )
        .unwrap()
    }

    /// A meter that has seen the zone `id` advance, which is then back at `start`.
    fn meter(&self, id: &str, start: u64) -> Meter {
        let meter = calibrated(self.open(&cpu()), |count| self.set(id, count));
        self.set(id, start);
        meter
    }
}

fn cpu() -> DeviceInfo {
    DeviceInfo::new("a CPU").on(Hardware::cpu(2))
}

#[test]
fn a_wrap_is_counted_through_the_range() {
    let tree = Tree::package(Some(RANGE));
    let energy = during(&tree.meter(PACKAGE, 262_143_000_000), || tree.set(PACKAGE, 500_000));
    assert_eq!((energy.total.value(), energy.total.source()), (0.828_850, Measured));
}

#[test]
fn a_wrap_is_unknown_without_the_range_and_later_windows_are_measured() {
    let tree = Tree::package(None);
    let meter = tree.meter(PACKAGE, 262_143_000_000);
    expect_unavailable(&during(&meter, || tree.set(PACKAGE, 500_000)), "its range is unknown");
    assert_eq!(
        during(&meter, || tree.set(PACKAGE, 1_500_000)).total.to_string(),
        "1.00 J measured"
    );
}

#[test]
fn a_reset_a_leap_and_a_stall_are_not_measurements() {
    let tree = Tree::package(Some(RANGE));
    let meter = tree.meter(PACKAGE, 90_000_000);
    expect_unavailable(&during(&meter, || tree.set(PACKAGE, 5)), "as after a reset");
    expect_unavailable(&during(&meter, || tree.set(PACKAGE, RANGE / 2)), "as after a reset");
    let stall = || {
        tree.set(PACKAGE, RANGE / 2 + 1_000_000);
        sleep(Duration::from_millis(1500));
        tree.set(PACKAGE, RANGE / 2 + 2_000_000);
    };
    expect_unavailable(&during(&meter, stall), "did not move");
}

#[test]
fn several_wraps_in_one_window_all_count() {
    let tree = Tree::package(Some(20_000_000));
    let meter = tree.meter(PACKAGE, 0);
    let energy = during(&meter, || {
        for joules in 1..=83u64 {
            tree.set(PACKAGE, joules % 20 * 1_000_000);
            sleep(Duration::from_millis(10));
        }
    });
    assert_eq!((energy.total.value(), energy.total.source()), (83.0, Measured));
}

#[test]
fn nested_and_mirrored_zones_count_once_in_either_layout() {
    let zones = [
        ("intel-rapl", "intel-rapl:0", "package-0", 10),
        ("intel-rapl/intel-rapl:0", "intel-rapl:0:0", "core", 6),
        ("intel-rapl/intel-rapl:0", "intel-rapl:0:1", "dram", 2),
        ("intel-rapl-mmio", "intel-rapl-mmio:0", "package-0", 10),
        ("intel-rapl-mmio/intel-rapl-mmio:0", "intel-rapl-mmio:0:0", "dram", 2),
        ("intel-rapl", "intel-rapl:1", "psys", 20),
    ];
    for nested in [false, true] {
        let ids =
            zones.map(|(parent, id, ..)| if nested { format!("{parent}/{id}") } else { id.into() });
        let named: Vec<_> = ids.iter().zip(zones).map(|(id, zone)| (id.as_str(), zone.2)).collect();
        let tree = Tree::new(&named, Some(RANGE));
        let spend =
            || ids.iter().zip(zones).for_each(|(id, zone)| tree.set(id, zone.3 * 1_000_000));
        let energy = during(&tree.meter(&ids[0], 0), spend);
        assert_eq!(energy.total.to_string(), "12.0 J measured");
        assert_eq!(figures(&energy.parts), [("package-0", 10.0), ("package-0/dram", 2.0)]);
        assert_eq!(figures(&energy.apart), [("psys", 20.0)]);
    }
}

#[test]
fn every_package_must_advance_but_memory_need_not() {
    let zones = [(PACKAGE, "package-0"), ("intel-rapl:0:0", "dram"), ("intel-rapl:1", "package-1")];
    let tree = Tree::new(&zones, Some(RANGE));
    let meter = tree.meter(PACKAGE, 0);
    expect_unavailable(&during(&meter, || tree.set(PACKAGE, 1_000_000)), "package-1 did not move");
    let energy =
        during(&meter, || [PACKAGE, "intel-rapl:1"].iter().for_each(|id| tree.set(id, 3_000_000)));
    assert_eq!(figures(&energy.parts), [("package-0", 2.0), ("package-1", 3.0)]);
}

#[test]
fn memory_that_has_advanced_is_never_left_out_of_a_total() {
    let memory = "intel-rapl:0:0";
    let tree = Tree::new(&[(PACKAGE, "package-0"), (memory, "dram")], Some(RANGE));
    let meter = tree.meter(PACKAGE, 0);
    let energy = during(&meter, || [PACKAGE, memory].iter().for_each(|id| tree.set(id, 1_000_000)));
    assert_eq!(energy.total.to_string(), "2.00 J measured");
    expect_unavailable(&during(&meter, || tree.set(PACKAGE, 2_000_000)), "dram did not move");
}

#[test]
fn a_zone_without_a_name_is_not_left_out_of_a_total() {
    let tree = Tree::new(&[(PACKAGE, "package-0"), ("intel-rapl:1", "package-1")], Some(RANGE));
    std::fs::remove_file(tree.file("intel-rapl:1", "name")).unwrap();
    let energy = during(&tree.meter(PACKAGE, 0), || tree.set(PACKAGE, 1_000_000));
    expect_unavailable(&energy, "intel-rapl:1/name cannot be read");
}

#[test]
fn an_unreadable_counter_is_unavailable_with_the_remedy() {
    let tree = Tree::package(Some(RANGE));
    let file = tree.file(PACKAGE, "energy_uj");
    std::fs::set_permissions(&file, std::os::unix::fs::PermissionsExt::from_mode(0o000)).unwrap();
    if std::fs::read(&file).is_ok() {
        // Root reads any ordinary file, but not a write-only setting of the kernel.
        std::fs::remove_file(&file).unwrap();
        std::os::unix::fs::symlink("/proc/sys/vm/drop_caches", &file).unwrap();
    }
    let meter = tree.open(&cpu());
    let energy = during(&meter, || sleep(Duration::from_millis(1)));
    expect_unavailable(&energy, "energy_uj: permission denied; run as root");
    assert!(meter.status()[0].to_string().starts_with("cpu: estimated; meter unavailable: "));
}

#[test]
fn a_counter_that_never_moves_or_is_absent_is_unavailable() {
    for (tree, words) in
        [(Tree::package(Some(RANGE)), "did not move"), (Tree::new(&[], None), "has no RAPL zone")]
    {
        let meter = tree.open(&cpu());
        assert_eq!(meter.shortest_window(), Duration::ZERO);
        expect_unavailable(&during(&meter, || sleep(Duration::from_millis(1))), words);
        assert_eq!(meter.idle().to_string(), "10.0 W estimated");
        assert!(meter.fit(&[]).unwrap_err().to_string().starts_with("fitting needs a meter"));
    }
}

#[test]
fn a_failed_reading_or_a_short_window_is_not_a_measurement() {
    let tree = Tree::package(Some(RANGE));
    let meter = tree.meter(PACKAGE, 0);
    expect_unavailable(&during(&meter, || tree.set(PACKAGE, "junk")), "holds no number");
    expect_unavailable(&during(&meter, || tree.set(PACKAGE, 7)), "holds no number");
    let short = (0..100)
        .map(|_| meter.start().energy(Activity::default()))
        .min_by_key(|energy| energy.time);
    expect_unavailable(&short.unwrap(), "too short for RAPL");
}

#[test]
fn the_estimate_is_the_documented_sum() {
    let (tree, second) = (Tree::new(&[], None), Duration::from_secs(1));
    let estimate = |hardware| {
        let meter = tree.open(&DeviceInfo::new("any").on(hardware));
        meter.estimate(2 * second, Activity::new(second, Cost::new(1e11, 1e10))).value()
    };
    assert!((estimate(Hardware::cpu(3)) - (20.0 + 12.0 + 4.0 + 1.0)).abs() < 1e-9);
    assert!((estimate(Hardware::Other) - ((20.0 + 4.0) + (60.0 + 60.0 + 0.5 + 0.6))).abs() < 1e-9);
}

#[derive(Default)]
struct Own(AtomicU64);

impl EnergyCounter for Own {
    fn name(&self) -> &str {
        "board"
    }

    fn read(&self) -> Result<u64> {
        Ok(self.0.load(Relaxed))
    }
}

#[test]
fn a_measured_device_beside_an_estimated_host_is_estimated_in_all() {
    let (tree, own) = (Tree::new(&[], None), Arc::new(Own::default()));
    let meter = tree.open(&DeviceInfo::new("a board").with_energy_counter(own.clone()));
    let meter = calibrated(meter, |count| own.0.store(count, Relaxed));
    let energy = during(&meter, || _ = own.0.fetch_add(5_000_000, Relaxed));
    assert_eq!(energy.parts[1].to_string(), "board: 5.00 J measured by its driver");
    assert_eq!((energy.parts[0].joules.source(), energy.total.source()), (Estimated, Estimated));
    let stop = AtomicBool::new(false);
    let idle = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                own.0.fetch_add(1, Relaxed);
                sleep(Duration::from_millis(1));
            }
        });
        (meter.idle(), stop.store(true, Relaxed)).0
    });
    assert_eq!((idle.parts["board"].source(), idle.total.source()), (Measured, Estimated));
}

#[test]
fn an_integrated_gpu_is_inside_its_package() {
    let tree = Tree::package(Some(RANGE));
    let meter = tree.open(&DeviceInfo::new("a GPU").on(Hardware::IntegratedGpu));
    let meter = calibrated(meter, |count| tree.set(PACKAGE, count));
    tree.set(PACKAGE, 0);
    assert_eq!(
        figures(&during(&meter, || tree.set(PACKAGE, 4_000_000)).parts),
        [("package-0", 4.0)]
    );
}

#[test]
fn powermetrics_gives_the_chips_in_use_and_is_labelled_an_estimate() {
    let file = Mutex::new(tempfile::NamedTempFile::new().unwrap());
    let sample = || {
        let text = "*** Sampled system activity (now) (500.00ms elapsed) ***\nCPU Power: 2000 mW\nGPU Power: 9000 mW\nANE Power: 6000 mW\n";
        file.lock().unwrap().write_all(text.as_bytes()).unwrap();
    };
    let options = MeterOptions::new().powermetrics(file.lock().unwrap().path());
    let meter =
        Meter::open(&DeviceInfo::new("a Mac").on(Hardware::NeuralEngine), &options).unwrap();
    let meter = calibrated(meter, |_| sample());
    let energy = during(&meter, sample);
    assert_eq!(figures(&energy.parts), [("cpu", 1.0), ("ane", 3.0)]);
    assert_eq!(energy.parts[1].to_string(), "ane: 3.00 J estimated by powermetrics");
    expect_unavailable(
        &during(&meter, || file.lock().unwrap().as_file().set_len(0).unwrap()),
        "began its file again",
    );
}

/// A second of work.
fn work() -> Activity {
    Activity::new(Duration::from_secs(1), Cost::new(1e12, 1e9))
}

/// Runs `check` on a meter that follows a `powermetrics` whose every sample has these lines.
fn with_powermetrics(hardware: Hardware, lines: &str, check: impl FnOnce(&Meter) + Send) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let options = MeterOptions::new().powermetrics(file.path()).model(EnergyModel::default());
    let meter = Meter::open(&DeviceInfo::new("a Mac").on(hardware), &options).unwrap();
    let sample = format!("*** Sampled system activity (now) (1.00ms elapsed) ***\n{lines}");
    std::thread::scope(|scope| {
        let checking = scope.spawn(|| check(&meter));
        while !checking.is_finished() {
            file.write_all(sample.as_bytes()).unwrap();
            sleep(Duration::from_millis(1));
        }
    });
}

fn while_doing(meter: &Meter, activity: Activity) -> Energy {
    let time = meter.shortest_window();
    let window = meter.start();
    sleep(time);
    window.energy(activity)
}

#[test]
fn a_chip_that_works_at_0_watts_is_estimated_and_one_that_rests_is_not() {
    for (hardware, name, lines) in [
        (Hardware::NeuralEngine, "ane", "CPU Power: 2000 mW\nANE Power: 0 mW\n"),
        (Hardware::IntegratedGpu, "gpu", "CPU Power: 2000 mW\n"),
    ] {
        with_powermetrics(hardware, lines, |meter| {
            let energy = while_doing(meter, work());
            let [cpu, chip] = &energy.parts[..] else { panic!("{energy}") };
            assert_eq!((cpu.meter.as_deref(), chip.meter.as_deref()), (Some("powermetrics"), None));
            assert!(chip.name == name && chip.joules.value() > 0.5, "{energy}");
            assert!(chip.to_string().contains(&format!("gave 0 W for {name} while it worked")));
            assert_eq!(energy.total.value(), cpu.joules.value() + chip.joules.value());

            let error = meter.fit(&[energy.clone(), energy.clone(), energy]).unwrap_err();
            assert!(error.to_string().contains("gave 0 W"), "{error}");
            let resting = while_doing(meter, Activity::default());
            assert_eq!(figures(&resting.parts)[1], (name, 0.0));
        });
    }
}

#[test]
fn an_intel_macs_gpu_is_inside_its_package() {
    let lines = "Intel energy model derived package power (CPUs+GT+SA): 1.25W\n";
    with_powermetrics(Hardware::IntegratedGpu, lines, |meter| {
        let energy = while_doing(meter, work());
        assert!(energy.parts.len() == 1 && energy.parts[0].meter.is_some(), "{energy}");
    });
}

#[test]
fn a_backends_counter_that_stops_while_its_device_works_is_estimated() {
    let own = Arc::new(Own::default());
    let meter =
        Tree::new(&[], None).open(&DeviceInfo::new("a board").with_energy_counter(own.clone()));
    let meter = calibrated(meter, |count| own.0.store(count, Relaxed));
    let energy = while_doing(&meter, work());
    assert!(energy.parts[1].to_string().contains("board did not move"), "{energy}");
    assert_eq!(energy.total, meter.estimate(energy.time, work()));
}

#[test]
fn parts_that_share_a_name_are_both_in_the_power() {
    let meter = Tree::new(&[], None).open(&DeviceInfo::new("a board"));
    let mut energy = while_doing(&meter, work());
    energy.parts[1].name = "cpu".into();
    let power = energy.power();
    assert_eq!(power.parts["cpu"], power.total);
}

/// A board that draws 20 W at rest, and whatever is added to it.
struct Board(std::time::Instant, AtomicU64);

impl EnergyCounter for Board {
    fn name(&self) -> &str {
        "board"
    }

    fn read(&self) -> Result<u64> {
        Ok(20 * self.0.elapsed().as_micros() as u64 + self.1.load(Relaxed))
    }
}

#[test]
fn a_fit_recovers_a_boards_coefficients() {
    let board = Arc::new(Board(std::time::Instant::now(), AtomicU64::new(0)));
    let meter =
        Tree::new(&[], None).open(&DeviceInfo::new("a board").with_energy_counter(board.clone()));
    let sample = |[operations, bytes]: [f64; 2]| {
        let work = || {
            board.1.fetch_add(((3.0 * operations + 70.0 * bytes) / 1e6) as u64, Relaxed);
            sleep(Duration::from_millis(5));
            Ok(())
        };
        meter.repeat(Duration::ZERO, Cost::new(operations, bytes), work).unwrap().1
    };
    let fit =
        meter.fit(&[[2e12, 2e8], [2e9, 1e11], [2e11, 1e10], [1e12, 2e10]].map(sample)).unwrap();
    let found = fit.model.get(Processor::Gpu);
    for (found, wanted) in [
        (found.idle_watts, 20.0),
        (found.picojoules_per_operation, 3.0),
        (found.picojoules_per_byte, 70.0),
    ] {
        assert!((found / wanted - 1.0).abs() < 0.1, "{fit:?}");
    }
    assert_eq!(fit.model.get(Processor::Cpu), EnergyModel::default().get(Processor::Cpu));
}
