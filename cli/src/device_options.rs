//! The options that choose a device, and the plug-ins that it may come from.

use std::path::PathBuf;
use std::sync::OnceLock;

use clap::Args;
use isobit::extend::Registry;
use isobit::plugins::Plugin;
use isobit::{CompileOptions, Device, DeviceOptions, Error, Result};

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub(crate) struct DeviceArgs {
    /// The backend; `isobit devices` lists them
    #[arg(long, default_value = "cpu")]
    pub(crate) backend: String,
    #[command(flatten)]
    pub(crate) tuning: Tuning,
    /// Let kernels run that are only within an error bound of the reference
    #[arg(long)]
    pub(crate) allow_bounded: bool,
}

#[derive(Args)]
pub(crate) struct Tuning {
    /// Threads of the cpu backend [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Instruction set of the cpu backend [default: the best here]
    #[arg(long, value_parser = ["scalar", "avx2", "avx2vnni", "avx512", "neon"])]
    isa: Option<String>,
    /// Adapter of the wgpu backend, by index or by part of its name [default: the first]
    #[arg(long, value_name = "NAME", value_parser = gpu_adapter)]
    adapter: Option<String>,
    /// Exact arithmetic of the wgpu backend [default: auto, the fastest that is exact there]
    #[arg(long, value_parser = ["auto", "guarded", "integer"])]
    arithmetic: Option<String>,
    /// GPU of the cuda backend, by index [default: 0]
    #[arg(long, value_name = "N")]
    device: Option<u16>,
    /// For the ane backend, compute with coremltools in this Python, and not with Core ML
    #[arg(long, value_name = "PYTHON")]
    evaluator: Option<String>,
    /// For the ane backend, what Core ML may use; cpu tells a bad package from one that the Neural Engine refuses [default: ane]
    #[arg(long, value_parser = ["ane", "cpu"], conflicts_with = "evaluator")]
    units: Option<String>,
    /// An option of a plug-in's backend; may be repeated
    #[arg(long, value_name = "KEY=VALUE", requires = "plugin", value_parser = key_and_value)]
    option: Vec<(String, String)>,
    #[command(flatten)]
    pub(crate) plugins: Plugins,
}

fn gpu_adapter(text: &str) -> Result<String, &'static str> {
    if isobit::internal::files::folder::Folder::at(text).is_adapter()
        && !text.is_empty()
        && text.parse::<usize>().is_err()
    {
        return Err("this flag names a GPU; give a LoRA adapter to --lora-adapter");
    }
    Ok(text.into())
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.trim().into(), value.into()))
        .ok_or("give KEY=VALUE")
}

#[derive(Args)]
pub(crate) struct Plugins {
    /// Load kernels or backends from a shared library, which is native code with your rights; may be repeated
    #[arg(long, value_name = "PATH")]
    pub(crate) plugin: Vec<PathBuf>,
    #[arg(skip)]
    loaded: OnceLock<Result<Registry>>,
}

impl Plugins {
    /// What is linked, and the plug-ins.
    pub(crate) fn registry(&self) -> Result<&Registry> {
        let load = || {
            let mut registry = Registry::linked()?.clone();
            for path in &self.plugin {
                // SAFETY: the user named this library, to have it run.
                unsafe { Plugin::load(path) }?.add_to(&mut registry)?;
            }
            Ok(registry)
        };
        self.loaded.get_or_init(load).as_ref().map_err(Error::clone)
    }
}

fn is_plug_in(backend: &str) -> bool {
    Registry::linked().is_ok_and(|linked| linked.backend(backend).is_err())
}

impl Tuning {
    /// An error if none of the backends that will be opened takes `--option`, and it is given.
    pub(crate) fn expect_options_used<'a>(
        &self,
        backends: impl IntoIterator<Item = &'a str>,
    ) -> Result<()> {
        match self.option.first() {
            Some((name, _)) if !backends.into_iter().any(is_plug_in) => Err(Error::invalid(
                format!("--option {name} is for a plug-in's backend; name that with --backend"),
            )),
            _ => Ok(()),
        }
    }

    /// The settings that apply to `backend`. A script may then pass the same flags to every backend.
    pub(crate) fn options(&self, backend: &str) -> DeviceOptions {
        let given = [
            ("cpu", "threads", self.threads.map(|threads| threads.to_string())),
            ("cpu", "isa", self.isa.clone()),
            ("wgpu", "adapter", self.adapter.clone()),
            ("wgpu", "arithmetic", self.arithmetic.clone()),
            ("ane", "units", self.units.clone()),
            ("ane", "evaluator", self.evaluator.clone()),
            ("cuda", "device", self.device.map(|index| index.to_string())),
        ];
        let given = given.into_iter().filter(|(owner, ..)| *owner == backend);
        let given = given.filter_map(|(_, name, value)| Some((name, value?)));
        let others = self
            .option
            .iter()
            .filter(|_| is_plug_in(backend))
            .map(|(name, value)| (name.as_str(), value.clone()));
        given
            .chain(others)
            .fold(DeviceOptions::new(), |options, (name, value)| options.with(name, value))
    }

    pub(crate) fn open(&self, backend: &str) -> Result<Device> {
        if !self.plugins.plugin.is_empty() {
            crate::output::note(format_args!(
                "admitting plug-ins on {backend}; if that crashes, `isobit conform --plugin` names the kernel"
            ));
        }
        let options = isobit::internal::share_machine(backend, self.options(backend));
        Device::open_in(self.plugins.registry()?, backend, &options)
    }
}

impl DeviceArgs {
    pub(crate) fn open(&self) -> Result<Device> {
        self.tuning.expect_options_used([&*self.backend])?;
        self.tuning.open(&self.backend)
    }

    /// Opens the device, and one of another backend.
    pub(crate) fn open_with(&self, other: &str) -> Result<[Device; 2]> {
        self.tuning.expect_options_used([&self.backend, other])?;
        Ok([self.tuning.open(&self.backend)?, self.tuning.open(other)?])
    }

    pub(crate) fn compile(&self) -> CompileOptions {
        CompileOptions::new().allow_bounded(self.allow_bounded)
    }
}
