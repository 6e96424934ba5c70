//! The GGUF container: one file, or the numbered parts that `llama-gguf-split` makes of one.
//!
//! Each part is a whole GGUF file with some of the tensors. The first has the model's metadata.

mod header;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use isobit_core::{Constant, Error, Result};

use self::header::{GgufFile, MAX_ENTRIES};
use crate::{ConfigMap, DataFile};

/// An open GGUF model.
pub struct GgufModel {
    /// The metadata's keys and values.
    pub metadata: ConfigMap,
    /// The file, or each part in order.
    pub files: Vec<Arc<DataFile>>,
    /// Every tensor, each to be read when a device packs it.
    pub constants: BTreeMap<String, Constant>,
}

/// The name of one part of a model, as in `NAME-00001-of-00003.gguf`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PartName<'a> {
    /// What comes before the numbers.
    pub stem: &'a str,
    /// The part's number, counting from 1.
    pub number: u64,
    /// How many parts there are.
    pub count: u64,
}

impl<'a> PartName<'a> {
    /// `None` for any other name.
    pub fn parse(name: &'a str) -> Option<Self> {
        let five_digits = |text: &str| {
            let is_digits = text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
            text.parse().ok().filter(|_| is_digits)
        };
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        Some(Self { stem, number: five_digits(number)?, count: five_digits(count)? })
    }

    /// The names of all the parts.
    pub fn all(self) -> impl Iterator<Item = String> {
        let Self { stem, count, .. } = self;
        (1..=count).map(move |number| format!("{stem}-{number:05}-of-{count:05}.gguf"))
    }
}

impl GgufModel {
    /// Reads the header of a file, and those of its other parts. A tensor of a type that is not supported is an error.
    pub fn open(path: &Path) -> Result<Self> {
        let given = GgufFile::open(path)?;
        let (number, count) = place_of(&given)?;
        if count <= 1 {
            return Self::of(given);
        }
        let name = path.file_name().and_then(|name| PartName::parse(name.to_str()?));
        let Some(name) = name.filter(|name| name.number == number && name.count == count) else {
            let problem =
                format!("is part {number} of {count}, and the parts are found by their names");
            let remedy = format!("name it NAME-{number:05}-of-{count:05}.gguf, beside the others");
            return Err(Error::bad_file(path, problem).with_remedy(remedy));
        };
        drop(given);

        let open_part = |(number, name): (u64, String)| {
            let path = path.with_file_name(name);
            if !path.exists() {
                let problem = format!(
                    "there is no such file, and it is part {number} of the model's {count}"
                );
                return Err(Error::not_found(&path, problem));
            }
            let part = GgufFile::open(&path)?;
            if place_of(&part)? != (number, count) {
                return Err(Error::bad_file(
                    &path,
                    format!("does not hold part {number} of {count}"),
                ));
            }
            Self::of(part)
        };
        let mut parts = (1..).zip(name.all()).map(open_part);
        let mut model = parts.next().expect("there are several parts")?;
        for part in parts {
            model.join(part?)?;
        }
        model.expect_all_tensors()?;
        Ok(model)
    }

    fn of(file: GgufFile) -> Result<Self> {
        Ok(Self { constants: file.constants()?, metadata: file.metadata, files: vec![file.file] })
    }

    fn join(&mut self, part: Self) -> Result<()> {
        let path = part.files[0].path();
        for (name, constant) in part.constants {
            if self.constants.contains_key(&name) {
                return Err(Error::bad_file(
                    path,
                    format!("it has `{name}`, as an earlier part does"),
                ));
            }
            self.constants.insert(name, constant);
        }
        if self.constants.len() as u64 > MAX_ENTRIES {
            return Err(Error::bad_file(
                path,
                format!("the parts have over {MAX_ENTRIES} tensors"),
            ));
        }
        self.files.extend(part.files);
        Ok(())
    }

    fn expect_all_tensors(&self) -> Result<()> {
        let path = self.files[0].path();
        let declared: usize =
            self.metadata.require("split.tensors.count").map_err(|error| error.in_file(path))?;
        let found = self.constants.len();
        if found != declared {
            let problem = format!("it declares {declared} tensors, but the parts have {found}");
            return Err(
                Error::bad_file(path, problem).with_remedy("take every part from one source")
            );
        }
        Ok(())
    }
}

/// The file's number among its model's parts, counting from 1, and how many there are. A joined file says 0 parts.
fn place_of(file: &GgufFile) -> Result<(u64, u64)> {
    let read = |key| file.metadata.get::<u16>(key).map_err(|error| error.in_file(file.file.path()));
    let index = read("split.no")?.unwrap_or(0);
    let count = read("split.count")?.unwrap_or(1);
    let number = u64::from(index) + 1;
    if count > 1 && index >= count {
        return Err(Error::bad_file(
            file.file.path(),
            format!("claims to be part {number} of {count}"),
        ));
    }
    Ok((number, count.into()))
}
