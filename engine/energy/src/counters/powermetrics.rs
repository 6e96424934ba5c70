//! The text that macOS's `powermetrics` prints, as counters. Apple calls its figures estimates, and so do we.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use isobit_core::{EnergyCounter, Result};
use parking_lot::Mutex;

use crate::gauge::{Gauge, Kind};
use crate::zone::{Role, Zone};
use crate::{Processor, unavailable};

const ARGUMENTS: [&str; 6] = ["--samplers", "cpu_power,gpu_power", "-i", "100", "-b", "1"];
const REMEDY: &str = "keep `sudo powermetrics --samplers cpu_power,gpu_power -i 100 -b 1 -o FILE` running, \
                      and set ISOBIT_POWERMETRICS=FILE";

/// The running totals of a stream of samples.
#[derive(Default)]
struct Parser {
    /// The start of a line whose end has not come.
    line: Vec<u8>,
    /// The length of the present sample, and which processors it has given. Two samplers both give the GPU.
    sample: Option<(f64, [bool; 3])>,
    microjoules: [f64; 3],
    /// Set on an Intel Mac, which gives one figure for the package and its GPU.
    cpu_includes_gpu: Arc<AtomicBool>,
}

impl Parser {
    fn feed(&mut self, bytes: &[u8]) {
        const LONGEST_LINE: usize = 4096;
        for &byte in bytes {
            if byte == b'\n' {
                let line = std::mem::take(&mut self.line);
                self.accept(String::from_utf8_lossy(&line).trim());
            } else if self.line.len() < LONGEST_LINE {
                self.line.push(byte);
            }
        }
    }

    fn accept(&mut self, line: &str) -> Option<()> {
        let amount = |text: &str| text.trim().parse().ok().filter(|x: &f64| (0.0..1e9).contains(x));
        if line.starts_with("*** Sampled system activity") {
            let length = || amount(line.rsplit_once('(')?.1.split_once("ms elapsed")?.0);
            self.sample = length().map(|milliseconds| (milliseconds, [false; 3]));
            return Some(());
        }
        let (label, power) = line.split_once(':')?;
        let processor = match label {
            "CPU Power" => Processor::Cpu,
            "Intel energy model derived package power (CPUs+GT+SA)" => {
                self.cpu_includes_gpu.store(true, Relaxed);
                Processor::Cpu
            }
            "GPU Power" => Processor::Gpu,
            "ANE Power" => Processor::Ane,
            _ => return None,
        } as usize;
        let power = power.strip_suffix('W')?;
        let milliwatts =
            power.strip_suffix('m').map_or_else(|| Some(1e3 * amount(power)?), amount)?;
        let (milliseconds, given) = self.sample.as_mut()?;
        if !std::mem::replace(&mut given[processor], true) {
            self.microjoules[processor] += milliwatts * *milliseconds;
        }
        Some(())
    }
}

enum Feed {
    /// Read up to its end at each poll.
    File(File),
    /// A thread reads its output.
    Child(Child),
}

impl Drop for Feed {
    fn drop(&mut self) {
        if let Self::Child(child) = self {
            // It may have ended already.
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

struct Counter {
    processor: Processor,
    feed: Arc<Mutex<Feed>>,
    parser: Arc<Mutex<Parser>>,
}

fn drain(mut from: impl Read, parser: &Mutex<Parser>) {
    let mut bytes = [0; 4096];
    while let Ok(count @ 1..) = from.read(&mut bytes) {
        parser.lock().feed(&bytes[..count]);
    }
}

fn remedy(problem: impl std::fmt::Display) -> isobit_core::Error {
    unavailable(format!("{problem}; {REMEDY}"))
}

impl EnergyCounter for Counter {
    fn name(&self) -> &str {
        self.processor.name()
    }

    fn read(&self) -> Result<u64> {
        match &mut *self.feed.lock() {
            Feed::File(file) => {
                if file.stream_position().ok() > file.metadata().ok().map(|about| about.len()) {
                    file.seek(SeekFrom::End(0)).map_err(remedy)?;
                    return Err(unavailable(
                        "powermetrics began its file again, so samples were lost",
                    ));
                }
                drain(file, &self.parser);
            }
            Feed::Child(child) => {
                if !matches!(child.try_wait(), Ok(None)) {
                    return Err(remedy("powermetrics ended, as it does without root"));
                }
            }
        }
        Ok(self.parser.lock().microjoules[self.processor as usize] as u64)
    }

    fn is_modelled(&self) -> bool {
        true
    }
}

fn gauge(feed: Feed, parser: Arc<Mutex<Parser>>, covers: &[Processor]) -> Result<Gauge> {
    let feed = Arc::new(Mutex::new(feed));
    let zone = |&processor| {
        let role =
            if processor == Processor::Cpu { Role::Needed } else { Role::PowerGated(processor) };
        let counter = Counter { processor, feed: feed.clone(), parser: parser.clone() };
        let mut zone = Zone::new(Arc::new(counter), role)?;
        if processor == Processor::Gpu {
            zone.included_elsewhere = parser.lock().cpu_includes_gpu.clone();
        }
        Ok(zone)
    };
    // What it reads may be published only every 2 seconds.
    let kind = Kind { name: "powermetrics", patience: Duration::from_secs(3), if_stuck: REMEDY };
    Gauge::new(kind, covers.iter().map(zone).collect::<Result<_>>()?)
}

/// Reads what is added to a file from now on.
pub(super) fn follow(path: &Path, covers: &[Processor]) -> Result<Gauge> {
    // Opening a pipe would wait for its writer.
    if !path.is_file() {
        return Err(remedy(format_args!("{} is not a file", path.display())));
    }
    let file = File::open(path).and_then(|mut file| file.seek(SeekFrom::End(0)).map(|_| file));
    let file =
        file.map_err(|error| remedy(format_args!("{}: {}", path.display(), error.kind())))?;
    gauge(Feed::File(file), Arc::default(), covers)
}

/// Starts `powermetrics`, with this program's own rights.
pub(super) fn start(covers: &[Processor]) -> Result<Gauge> {
    run(Command::new("/usr/bin/powermetrics").args(ARGUMENTS), covers)
}

fn run(command: &mut Command, covers: &[Processor]) -> Result<Gauge> {
    let failed = |error: std::io::Error| remedy(format_args!("cannot start powermetrics: {error}"));
    let command = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().map_err(failed)?;
    let (output, feed, parser) =
        (child.stdout.take(), Feed::Child(child), Arc::<Mutex<Parser>>::default());
    let fed = parser.clone();
    let read = move || output.map(|output| drain(output, &fed));
    std::thread::Builder::new().name("isobit-meter".into()).spawn(read).map_err(failed)?;
    gauge(feed, parser, covers)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "\n*** Sampled system activity (Tue Nov 28 14:37:01 2023 +0100) (200.50ms elapsed) ***\n\n\
        **** Processor usage ****\n\nCPU 0 frequency: 1608 MHz\nCPU Power: 1000 mW\nGPU Power: 20 mW\nANE Power: 4000 mW\n\
        Combined Power (CPU + GPU + ANE): 5020 mW\n\n**** GPU usage ****\n\nGPU Power: 22 mW\n";

    #[test]
    fn samples_add_up_however_they_are_cut_and_the_gpu_counts_once() {
        let text = format!("CPU Power: 9 mW\n{SAMPLE}{}", SAMPLE.replace('\n', "\r\n"));
        for piece in [1, 7, 1000] {
            let mut parser = Parser::default();
            text.as_bytes().chunks(piece).for_each(|bytes| parser.feed(bytes));
            assert_eq!(parser.microjoules, [401_000.0, 8020.0, 1_604_000.0]);
        }
    }

    #[test]
    fn an_intel_macs_package_is_read_and_nonsense_is_not() {
        let mut parser = Parser::default();
        parser.feed(b"*** Sampled system activity (x) (100ms elapsed) ***\nANE Power: NaN mW\nGPU Power: -3 mW\n\xff\n");
        parser.feed(b"Intel energy model derived package power (CPUs+GT+SA): 1.25W\n");
        parser.feed(b"*** Sampled system activity (x) (soon) ***\nANE Power: 5 mW\n");
        assert_eq!(parser.microjoules, [125_000.0, 0.0, 0.0]);
    }

    #[cfg(unix)]
    #[test]
    fn a_child_is_read_while_it_runs_and_gives_the_remedy_if_it_ends() {
        let period = |script: &str| {
            run(Command::new("sh").args(["-c", script, SAMPLE]), &[Processor::Cpu])?.period()
        };
        assert!(
            period("while printf %s \"$0\"; do sleep 0.02; done").unwrap()
                >= Duration::from_millis(10)
        );
        let error = period("exit 1").unwrap_err().to_string();
        assert!(error.contains("without root; keep `sudo powermetrics"), "{error}");
    }
}
