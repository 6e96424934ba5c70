//! The command that repeats a failure.

use isobit_core::{DeviceOptions, Registry};

use super::{Run, Target};

/// The backends whose options have flags of their own.
const BUILT_IN_BACKENDS: [&str; 4] = ["cpu", "wgpu", "cuda", "ane"];

impl Run<'_> {
    /// `selection` says what to run, such as `--case` and a name.
    pub(super) fn replay(
        &self,
        target: &Target,
        kernel: Option<&str>,
        selection: &[&str],
    ) -> String {
        let seed = self.suite.seed.to_string();
        let mut words = Vec::new();
        if let Some(id) = kernel {
            words.extend(["--kernel", id]);
        }
        words.extend(["--seed", &seed]);
        words.extend(selection);
        device_command(self.registry, target.device.backend(), target.device.options(), words)
    }

    /// The flag that gives this run's cases, for a failure that takes more than one of them.
    pub(super) fn level_flag(&self) -> Option<&'static str> {
        if self.suite.sample {
            Some("--sample")
        } else {
            self.suite.thorough.then_some("--thorough")
        }
    }
}

/// The command that loads a registry's plug-ins and opens one device, and then `rest`.
pub(super) fn device_command<'a>(
    registry: &Registry,
    backend: &str,
    options: &DeviceOptions,
    rest: impl IntoIterator<Item = &'a str>,
) -> String {
    let mut words = Vec::new();
    for plugin in registry.plugins() {
        words.extend(["--plugin".into(), plugin.path.display().to_string()]);
    }
    words.extend(["--backend".into(), backend.into()]);
    for (name, value) in options.iter() {
        if BUILT_IN_BACKENDS.contains(&backend) {
            words.extend([format!("--{name}"), value.into()]);
        } else {
            words.extend(["--option".into(), format!("{name}={value}")]);
        }
    }
    words.extend(rest.into_iter().map(String::from));
    command(&words)
}

/// `isobit conform` with these arguments, quoted for a shell.
pub(crate) fn command(arguments: &[String]) -> String {
    let mut line = String::from("isobit conform");
    for word in arguments {
        if word.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.=:,".contains(c)) {
            line += &format!(" {word}");
        } else {
            line += &format!(" '{}'", word.replace('\'', r"'\''"));
        }
    }
    line
}
