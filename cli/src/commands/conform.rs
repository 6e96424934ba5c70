use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use isobit::conformance::{Progress, Report, Suite};
use isobit::extend::Registry;
use isobit::internal::files::output::{OutputFile, expect_distinct};
use isobit::internal::{FUNCTIONS, save_failures, sweep};
use isobit::{Error, Result};
use serde_json::json;

use crate::device_options::Tuning;
use crate::options::progress_bar;
use crate::output;

/// Check every kernel against the reference
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  isobit conform --backend cpu --op matmul --seed 7 --html report.html"
)]
pub(crate) struct Conform {
    /// Only this backend, which must be available; may be repeated [default: all]
    #[arg(long)]
    backend: Vec<String>,
    /// Only this op; may be repeated
    #[arg(long, value_name = "NAME")]
    op: Vec<String>,
    /// Only this kernel, such as cpu/matmul-packed; may be repeated
    #[arg(long, value_name = "ID")]
    kernel: Vec<String>,
    /// Only this case, as a failure names it, or this check of a whole device; may be repeated
    #[arg(long, value_name = "NAME")]
    case: Vec<String>,
    /// Seeds the data and some of the sizes
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// Every kind of data at every size and thread count, and the largest shapes
    #[arg(long)]
    thorough: bool,
    /// Only a sample of the cases, for a device that is very slow
    #[arg(long, conflicts_with_all = ["thorough", "energy", "sweep"])]
    sample: bool,
    /// Also time and meter each kernel that passes
    #[arg(long)]
    energy: bool,
    /// Instead, check exp, log, tanh, erf, sin and cos on all 2^32 inputs [default backend: cpu]
    #[arg(long, conflicts_with_all = ["kernel", "case", "seed", "thorough", "energy", "junit", "html", "save"])]
    sweep: bool,
    /// Print JSON instead of the table
    #[arg(long)]
    json: bool,
    /// Also write a JUnit XML report
    #[arg(long, value_name = "F")]
    junit: Option<PathBuf>,
    /// Also write a web page
    #[arg(long, value_name = "F")]
    html: Option<PathBuf>,
    /// Save each failure's inputs and expected outputs in this folder, as .npy
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
    /// With --plugin, the seconds after which a case has hung [default: 60, or 600 with --thorough]
    #[arg(long, value_name = "S", requires = "plugin", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: Option<u32>,
    /// Run one task for another `isobit conform`
    #[arg(long, hide = true)]
    worker: bool,
    #[command(flatten)]
    tuning: Tuning,
}

fn exit_code(passed: bool) -> ExitCode {
    ExitCode::from(u8::from(!passed))
}

impl Conform {
    fn suite(&self, registry: &Registry) -> Suite {
        let names = registry.backends().map(|backend| backend.name());
        let paths: Vec<_> =
            self.tuning.plugins.plugin.iter().map(|path| path.to_string_lossy()).collect();
        let suite = Suite::new()
            .registry(registry.clone())
            .replay_with(paths.iter().flat_map(|path| ["--plugin", path]))
            .seed(self.seed)
            .thorough(self.thorough)
            .sample(self.sample)
            .energy(self.energy);
        let suite = names.fold(suite, |suite, name| suite.options(name, self.tuning.options(name)));
        let suite = self.backend.iter().fold(suite, |suite, backend| suite.backend(backend));
        let suite = self.op.iter().fold(suite, |suite, op| suite.op(op));
        let suite = self.kernel.iter().fold(suite, |suite, kernel| suite.kernel(kernel));
        self.case.iter().fold(suite, |suite, case| suite.case(case))
    }

    /// Plug-ins run in copies of this command, so that their crashes and hangs can be reported.
    fn report(&self, progress: impl Fn(&Progress<'_>) + Sync) -> Result<Report> {
        let plugins = &self.tuning.plugins;
        if plugins.plugin.is_empty() {
            return self.suite(plugins.registry()?).run_with_progress(progress);
        }
        let program =
            std::env::current_exe().map_err(|error| Error::file(Path::new("isobit"), error))?;
        let worker = || {
            let mut command = Command::new(&program);
            command.args(["conform", "--worker"]).args(std::env::args_os().skip(2));
            command
        };
        let timeout = Duration::from_secs(
            self.timeout.unwrap_or(if self.thorough { 600 } else { 60 }).into(),
        );
        let registry = if self.energy { plugins.registry()? } else { Registry::linked()? };
        self.suite(registry).run_isolated(worker, timeout, progress)
    }

    pub(crate) fn run(self) -> Result<ExitCode> {
        if self.worker {
            Suite::serve(|| Ok(self.suite(self.tuning.plugins.registry()?)));
            return Ok(ExitCode::SUCCESS);
        } else if self.sweep {
            return self.run_sweep();
        }
        expect_distinct(&[("--junit", self.junit.as_deref()), ("--html", self.html.as_deref())])?;
        let junit = self.junit.as_deref().map(OutputFile::new).transpose()?;
        let html = self.html.as_deref().map(OutputFile::new).transpose()?;
        let bar = progress_bar("{wide_bar} {pos}/{len} {msg:20}");
        let report = self.report(|progress| {
            bar.set_length(progress.total as u64);
            bar.set_position(progress.done as u64);
            bar.set_message(progress.name.to_string());
        })?;
        drop(bar);

        output::print_line(if self.json { report.to_json() } else { report.to_string() })?;
        if let Some(file) = junit {
            file.write_text(&report.to_junit()?)?;
        }
        if let Some(file) = html {
            file.write_text(&report.to_html()?)?;
        }
        if let Some(root) = &self.save {
            for folder in save_failures(&report, root)? {
                output::note(format_args!("saved {}", folder.display()));
            }
        }
        Ok(exit_code(report.is_pass()))
    }

    fn run_sweep(&self) -> Result<ExitCode> {
        let backend = match &self.backend[..] {
            [] => "cpu",
            [backend] => backend,
            _ => return Err(Error::invalid("--sweep takes one backend")),
        };
        let device = self.tuning.open(backend)?;
        let names = if self.op.is_empty() {
            FUNCTIONS.into()
        } else {
            self.op.iter().map(String::as_str).collect::<Vec<_>>()
        };
        let (mut results, mut failed) = (Vec::new(), 0);
        for name in names {
            output::note(format_args!("sweeping {name} on {device}"));
            let found = sweep(&device, name, 0, 1)?;
            let (ulps, input, status) = (
                found.worst_ulps,
                found.worst_input,
                if found.passed() { "passed" } else { "failed" },
            );
            failed += usize::from(!found.passed());
            results.push(json!({ "name": name, "status": status, "inputs": found.inputs, "worst_ulps": ulps, "worst_input_bits": input.to_bits() }));
            if !self.json {
                output::print_line(format_args!(
                    "{name:<5} {status}: at most {ulps:.3} ULP, at {input:e}, over {} inputs",
                    found.inputs
                ))?;
            }
        }
        if self.json {
            output::print_line(
                json!({ "passed": results.len() - failed, "failed": failed, "skipped": 0, "results": results }),
            )?;
        }
        Ok(exit_code(failed == 0))
    }
}
