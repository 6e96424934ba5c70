mod precision;
mod sweep;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use isobit::conformance::{Report, Suite};
use isobit::extend::{Grade, Registry};
use isobit::internal::files::output::{OutputFile, expect_distinct};
use isobit::internal::onnx_arrays::borrowed;
use isobit::internal::{
    Event, Judging, LiveTable, OpGraph, export_vectors, judge_vectors, save_failures,
};
use isobit::models::Model;
use isobit::{CompileOptions, Error, Result, Tensor};
use parking_lot::Mutex;

use self::precision::DeclaredPrecision;
use crate::Invocation;
use crate::device_options::Tuning;
use crate::onnx_inputs::OnnxInputArgs;
use crate::options::{AttrArgs, loading, progress_bar};
use crate::output;
use crate::single_op::parse_operand;

/// The flags that mean nothing without a device.
const DEVICE_FLAGS: [&str; 13] = [
    "backend",
    "kernel",
    "energy",
    "timeout",
    "threads",
    "isa",
    "adapter",
    "arithmetic",
    "device",
    "evaluator",
    "units",
    "option",
    "plugin",
];

const REPORT_FLAGS: [&str; 3] = ["junit", "html", "save"];

/// Check every kernel against the reference
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  isobit conform --backend cpu --op matmul --seed 7 --html report.html\n  \
isobit conform --backend cpu --op matmul --shape 7x576 --shape 576x192:bf16:constant\n  \
isobit conform --op softmax --sample --export vectors"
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
    /// Check the calls that this model makes, in place of the built-in cases
    #[arg(long, conflicts_with_all = ["shape", "case", "sample", "energy"])]
    model: Option<PathBuf>,
    #[command(flatten)]
    inputs: OnnxInputArgs,
    /// With --model, the most tokens in a sequence [default: the model's limit, up to 8192]
    #[arg(long, value_name = "N", requires = "model")]
    context: Option<usize>,
    /// With --model, the arithmetic of its quantised matrices [default: f32]
    #[arg(long, value_name = "TYPE", value_parser = crate::options::activations(), requires = "model")]
    activations: Option<isobit::models::Activations>,
    /// Check one call of --op: an input, such as 4x8, 4x8:bf16, 4x8:f32:constant or scalar:i32; repeat for each
    #[arg(long, requires = "op", conflicts_with_all = ["case", "sample", "energy"])]
    shape: Vec<String>,
    #[command(flatten)]
    settings: AttrArgs,
    /// Instead of running the cases, write them into this folder as .npy files with a manifest
    #[arg(long, value_name = "DIR", conflicts_with_all = DEVICE_FLAGS, conflicts_with_all = REPORT_FLAGS)]
    export: Option<PathBuf>,
    /// Grade the outputs that your own program has written into a folder from --export
    #[arg(long, value_name = "DIR", conflicts_with_all = DEVICE_FLAGS)]
    #[arg(conflicts_with_all = ["export", "model", "shape", "seed", "sample", "thorough"])]
    judge: Option<PathBuf>,
    /// With --judge, grade as bounded: f32, tf32, f16 or bf16, or INPUT,ACCUMULATOR,OUTPUT; add ,flush if subnormals
    /// may become zero [default: exact]
    #[arg(long, value_name = "FORMATS", requires = "judge", value_parser = precision::parse)]
    precision: Option<DeclaredPrecision>,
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
    #[arg(long, conflicts_with_all = ["kernel", "case", "seed", "thorough", "energy", "timeout"])]
    #[arg(conflicts_with_all = ["model", "shape", "set", "export", "judge"], conflicts_with_all = REPORT_FLAGS)]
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
    pub(crate) fn run(self, invocation: &Invocation) -> Result<ExitCode> {
        // Clap forgets that a flag requires another when that other conflicts with a third.
        let strays = [
            (
                self.settings.attrs()?.iter().next().is_some() && self.shape.is_empty(),
                "--set goes with --op and --shape",
            ),
            (self.precision.is_some() && self.judge.is_none(), "--precision goes with --judge"),
            (self.context.is_some() && self.model.is_none(), "--context goes with --model"),
            (self.activations.is_some() && self.model.is_none(), "--activations goes with --model"),
        ];
        if let Some((_, problem)) = strays.into_iter().find(|&(is_stray, _)| is_stray) {
            return Err(Error::invalid(problem));
        }
        if self.worker {
            Suite::serve(|| self.suite(self.tuning.plugins.registry()?));
            return Ok(ExitCode::SUCCESS);
        } else if self.sweep {
            return self.run_sweep();
        } else if let Some(folder) = &self.export {
            return self.export(folder);
        }
        let manifest = self.judge.as_ref().map(|folder| folder.join("manifest.json"));
        expect_distinct(&[
            ("--judge", manifest.as_deref()),
            ("--junit", self.junit.as_deref()),
            ("--html", self.html.as_deref()),
        ])?;
        let junit = self.junit.as_deref().map(OutputFile::new).transpose()?;
        let html = self.html.as_deref().map(OutputFile::new).transpose()?;

        let report = match &self.judge {
            Some(folder) => self.judge(folder)?,
            None => self.run_live(invocation)?,
        };
        output::print_line(match (self.json, &self.judge) {
            (true, _) => report.to_json(),
            (false, Some(_)) => report.to_string(),
            (false, None) => report.summary(),
        })?;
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

    fn suite(&self, registry: &Registry) -> Result<Suite> {
        if self.backend.is_empty() {
            self.tuning.expect_options_used(registry.backends().map(|backend| backend.name()))?;
        } else {
            self.tuning.expect_options_used(self.backend.iter().map(String::as_str))?;
        }
        let mut suite = Suite::new()
            .registry(registry.clone())
            .seed(self.seed)
            .thorough(self.thorough)
            .sample(self.sample)
            .energy(self.energy);
        for backend in registry.backends() {
            suite = suite.options(backend.name(), self.tuning.options(backend.name()));
        }
        for backend in &self.backend {
            suite = suite.backend(backend);
        }
        for kernel in &self.kernel {
            suite = suite.kernel(kernel);
        }
        for case in &self.case {
            suite = suite.case(case);
        }
        if !self.shape.is_empty() {
            // Here --op names the call and limits nothing, since a device may decompose it into others.
            return self.with_call(suite);
        }
        for op in &self.op {
            suite = suite.op(op);
        }
        let flags =
            [("--context", self.context.is_some()), ("--activations", self.activations.is_some())];
        let onnx = self.inputs.open(self.model.as_deref(), &flags)?;
        match (&self.model, onnx) {
            (Some(path), Some(onnx)) => {
                let (graph, _) = onnx.model.graph(&borrowed(&onnx.inputs))?;
                Ok(suite.graph(&graph).source(&path.display().to_string()))
            }
            (Some(model), None) => self.with_model(suite, model),
            (None, _) => Ok(suite),
        }
    }

    fn with_call(&self, suite: Suite) -> Result<Suite> {
        let [op] = &self.op[..] else { return Err(Error::invalid("--shape goes with one --op")) };
        let operands =
            self.shape.iter().map(|text| parse_operand(text)).collect::<Result<Vec<_>>>()?;
        let op =
            OpGraph::new(op, &operands, &self.settings.attrs()?, 1, |ty, _| Tensor::zeros(ty))?;
        let call = op.call()?;
        if call.outputs().iter().all(|output| output.is_empty()) {
            return Err(Error::invalid(format!("{call} has no elements to compute")));
        }
        Ok(suite.graph(&op.graph).source(&call.to_string()))
    }

    fn with_model(&self, mut suite: Suite, model: &Path) -> Result<Suite> {
        let mut options = loading(CompileOptions::new());
        let mut source = model.display().to_string();
        if let Some(tokens) = self.context {
            source += &format!(", with a context of {tokens}");
            options = options.context(tokens);
        }
        if let Some(activations) = self.activations {
            source += &format!(", with {} activations", activations.name());
            options = options.activations(activations);
        }
        for graph in Model::step_graphs(model, &options)? {
            suite = suite.graph(&graph);
        }
        Ok(suite.source(&source))
    }

    /// Runs the suite, and prints the table's rows as they come. With --json, they go to stderr if anything failed.
    fn run_live(&self, invocation: &Invocation) -> Result<Report> {
        let bar = progress_bar("{wide_bar} {pos}/{len} {msg:20}");
        let table = Mutex::new(LiveTable::default());
        self.report(invocation, &|event| {
            if let Event::Started(progress) = event {
                bar.set_length(progress.total as u64);
                bar.set_position(progress.done as u64);
                bar.set_message(progress.name.to_string());
                return;
            }
            let mut table = table.lock();
            let text = table.text(event);
            let has_failure = matches!(event, Event::Finished(all) if all.iter().any(|one| one.failure().is_some()));
            if !self.json {
                // The summary reports a stdout that cannot be written.
                let _ = bar.suspend(|| output::print(text));
            } else if has_failure {
                bar.suspend(|| output::note(text.trim_end()));
            }
        })
    }

    /// Plug-ins run in copies of this command, so that their crashes and hangs can be reported.
    fn report(
        &self,
        invocation: &Invocation,
        observer: &(dyn Fn(Event<'_>) + Sync),
    ) -> Result<Report> {
        let plugins = &self.tuning.plugins;
        if plugins.plugin.is_empty() {
            return self.suite(plugins.registry()?)?.run_observed(observer);
        }
        let launcher = invocation.launcher()?;
        let worker = || {
            let mut command = Command::new(&launcher[0]);
            command.args(&launcher[1..]);
            command.args(["conform", "--worker"]).args(&invocation.arguments[1..]);
            command
        };
        let seconds = self.timeout.unwrap_or(if self.thorough { 600 } else { 60 });
        let registry = if self.energy { plugins.registry()? } else { Registry::linked()? };
        self.suite(registry)?.run_isolated(worker, Duration::from_secs(seconds.into()), observer)
    }

    fn export(&self, folder: &Path) -> Result<ExitCode> {
        let cases = export_vectors(&self.suite(Registry::linked()?)?, self.seed, folder)?;
        let manifest = folder.join("manifest.json");
        if self.json {
            output::print_line(
                serde_json::json!({ "cases": cases, "manifest": manifest.to_string_lossy() }),
            )?;
        } else {
            output::print_line(format_args!("{cases} cases in {}", manifest.display()))?;
        }
        Ok(ExitCode::SUCCESS)
    }

    fn judge(&self, folder: &Path) -> Result<Report> {
        let mut arguments = vec!["--judge".into(), folder.to_string_lossy().into()];
        let mut grade = Grade::Exact;
        if let Some(DeclaredPrecision { precision, text }) = &self.precision {
            arguments.extend(["--precision".into(), text.clone()]);
            grade = Grade::Bounded(*precision);
        }
        judge_vectors(folder, Judging { grade, ops: &self.op, cases: &self.case, arguments })
    }

    fn run_sweep(&self) -> Result<ExitCode> {
        let backend = match &self.backend[..] {
            [] => "cpu",
            [backend] => backend,
            _ => return Err(Error::invalid("--sweep takes one backend")),
        };
        self.tuning.expect_options_used([backend])?;
        Ok(exit_code(sweep::run(&self.tuning.open(backend)?, &self.op, self.json)?))
    }
}
