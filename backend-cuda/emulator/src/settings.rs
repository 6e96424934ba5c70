//! The `ISOBIT_EMULATOR_*` environment variables.

use std::env;
use std::fs::File;
use std::io::Write;
use std::str::FromStr;

use crate::defects::Defects;
use crate::error::{Result, error};

pub(crate) struct EmulatorSettings {
    pub(crate) memory: usize,
    pub(crate) driver_version: u32,
    pub(crate) capability: u32,
    pub(crate) devices: u8,
    pub(crate) watts: u64,
    pub(crate) jit_error: Option<String>,
    defects: Defects,
    /// The only device that has the defects, if not all do.
    defective_device: Option<i32>,
    log: Option<LogFile>,
    pub(crate) counts: Option<LogFile>,
}

/// A file that a variable names, to which lines are appended.
pub(crate) struct LogFile {
    variable: &'static str,
    file: File,
}

impl LogFile {
    fn named_by(variable: &'static str) -> Result<Option<Self>> {
        let Some(path) = env::var_os(variable) else { return Ok(None) };
        let file = File::options().create(true).append(true).open(path);
        let file = file.map_err(|cause| error!(InvalidValue, "{variable}: {cause}"))?;
        Ok(Some(Self { variable, file }))
    }

    pub(crate) fn add_line(&self, line: &str) -> Result {
        // One write for the whole line, so that the lines of two threads never mix.
        let written = (&self.file).write_all(format!("{line}\n").as_bytes());
        written.map_err(|cause| error!(Unknown, "{}: {cause}", self.variable))
    }
}

impl EmulatorSettings {
    pub(crate) fn from_environment() -> Result<Self> {
        Ok(Self {
            memory: number("ISOBIT_EMULATOR_MEMORY", 8 << 30)?,
            driver_version: number("ISOBIT_EMULATOR_DRIVER_VERSION", 12040)?,
            capability: number("ISOBIT_EMULATOR_CAPABILITY", 75)?,
            devices: number("ISOBIT_EMULATOR_DEVICES", 1)?,
            watts: number("ISOBIT_EMULATOR_WATTS", 100)?,
            jit_error: env::var("ISOBIT_EMULATOR_JIT_ERROR").ok(),
            defects: Defects::from_environment()?,
            defective_device: optional_number("ISOBIT_EMULATOR_DEFECTIVE_DEVICE")?,
            log: LogFile::named_by("ISOBIT_EMULATOR_LOG")?,
            counts: LogFile::named_by("ISOBIT_EMULATOR_COUNTS")?,
        })
    }

    pub(crate) fn defects_of(&self, device: i32) -> Defects {
        let has_them = self.defective_device.is_none_or(|only| only == device);
        if has_them { self.defects.clone() } else { Defects::default() }
    }

    pub(crate) fn log_call(&self, name: &str) -> Result {
        self.log.as_ref().map_or(Ok(()), |log| log.add_line(name))
    }

    /// The major and minor number of the newest PTX that this driver compiles.
    pub(crate) fn newest_ptx(&self) -> (u32, u32) {
        match (self.driver_version / 1000, self.driver_version % 1000 / 10) {
            (..=9, _) => (6, 2),
            (10, minor) => (6, minor + 3),
            // CUDA 12.6 brought no new PTX.
            (12, minor @ 6..) => (8, minor - 1),
            (major, minor) => (major - 4, minor),
        }
    }
}

fn number<T: FromStr>(name: &str, default: T) -> Result<T> {
    Ok(optional_number(name)?.unwrap_or(default))
}

pub(crate) fn optional_number<T: FromStr>(name: &str) -> Result<Option<T>> {
    let Ok(text) = env::var(name) else { return Ok(None) };
    let number = text.parse();
    number.map(Some).map_err(|_| error!(InvalidValue, "{name}={text} is not a number in range"))
}
