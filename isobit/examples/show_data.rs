//! Prints what a data file trains a model on: a line of JSON for each sequence, with its ids and its labels.
//!
//! `cargo run --release --example show_data -- MODEL FILE`

use isobit::models::Model;
use isobit::train::Dataset;
use isobit::{Device, Error, Result};

/// The label of a token that is not scored.
const UNSCORED: i64 = -100;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [model, file] = &arguments[..] else {
        return Err(Error::invalid("give a model and a data file"));
    };
    let model = Model::load(model, &Device::open("cpu")?)?;
    let data = Dataset::read_whole(file, &model)?;
    for sequence in data.sequences() {
        let ids = sequence.tokens();
        let label = |(&id, &is_scored): (&u32, &bool)| if is_scored { id.into() } else { UNSCORED };
        let labels: Vec<i64> =
            ids.iter().zip([false].iter().chain(sequence.mask())).map(label).collect();
        println!(r#"{{"input_ids": {ids:?}, "labels": {labels:?}}}"#);
    }
    data.notes().iter().for_each(|note| eprintln!("note: {note}"));
    Ok(())
}
