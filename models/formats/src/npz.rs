//! NumPy's `.npz` archives, which are ZIP files of named `.npy` arrays.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use isobit_core::{Error, Result, Tensor};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

/// The most bytes in an archive, and in its arrays once they are decompressed.
const MAX_BYTES: u64 = 1 << 35;

/// One array of an archive.
pub struct Array {
    /// Its name, without `.npy`.
    pub name: String,
    /// Its values, converted as [`read_rounding`](crate::npy::read_rounding) does.
    pub tensor: Tensor,
    /// How many float64 values were changed by rounding.
    pub rounded: usize,
}

/// Reads what `numpy.savez` or `numpy.savez_compressed` wrote. `expect` can refuse an array, by its name and its
/// bytes, before it is read.
pub fn read(path: &Path, expect: impl Fn(&str, u64) -> Result<()>) -> Result<Vec<Array>> {
    let (file, _) = crate::open_regular(path, MAX_BYTES, "an .npz archive")?;
    let damaged = |error: zip::result::ZipError| {
        Error::bad_file(path, format_args!("is not an .npz archive, or is damaged: {error}"))
    };
    let mut archive = ZipArchive::new(file).map_err(damaged)?;
    let mut arrays = Vec::new();
    let mut total: u64 = 0;
    for index in 0..archive.len() {
        let entry = archive.by_index(index).map_err(damaged)?;
        let file_name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let name = file_name.strip_suffix(".npy").unwrap_or(&file_name).to_string();
        let len = entry.size();
        expect(&name, len).map_err(|error| error.about(path.display()))?;
        total = total.saturating_add(len);
        if total > MAX_BYTES {
            return Err(Error::bad_file(
                path,
                format_args!("holds more than {MAX_BYTES} bytes, which is the limit"),
            ));
        }
        let parsed = crate::npy::parse(entry, Some(len));
        let (tensor, rounded) =
            parsed.map_err(|error| error.about(format_args!("{name:?}")).in_file(path))?;
        arrays.push(Array { name, tensor, rounded });
    }
    Ok(arrays)
}

/// Writes an archive without compression or dates, so that equal arrays give equal bytes. `encode` writes the `.npy`
/// file of the array with a number.
pub fn encode(
    out: &mut dyn Write,
    names: &[&str],
    encode: impl Fn(usize, &mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let options =
        SimpleFileOptions::DEFAULT.compression_method(CompressionMethod::Stored).large_file(true);
    let mut archive = ZipWriter::new_stream(out);
    for (number, name) in names.iter().enumerate() {
        archive.start_file(format!("{name}.npy"), options)?;
        let mut buffered = BufWriter::new(&mut archive);
        encode(number, &mut buffered)?;
        buffered.flush()?;
    }
    archive.finish()?;
    Ok(())
}
