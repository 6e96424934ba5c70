use isobit::models::{GenerateOptions, Model, ModelOptions};
use isobit::{Attrs, DType, Device, DeviceOptions, Graph, Ops, Result, Sampling, Tensor};
use isobit_core::float::with_hostile_mode;

use crate::{cpu, every_device, prompt, uniform};

#[test]
fn logits_are_the_same_on_every_device_and_in_any_chunks() -> Result<()> {
    let whole =
        Model::load("random:tiny", &Device::open("reference")?)?.logits(&prompt(600), 600)?;
    for device in every_device() {
        let model = Model::load("random:tiny", &device)?;
        for (len, chunk) in
            [1, 3, 7, 200, 600].into_iter().flat_map(|len| [1, 7, len].map(|chunk| (len, chunk)))
        {
            let logits = model.logits(&prompt(len), chunk)?;
            assert!(
                logits.bytes() == &whole.bytes()[..len * 256 * 4],
                "{device}, {len} tokens in chunks of {chunk}"
            );
        }
    }
    Ok(())
}

#[test]
fn the_size_of_the_context_changes_no_bit() -> Result<()> {
    let logits = |context| {
        Model::load_with("random:tiny", &cpu(), &ModelOptions::new().context(context))?
            .logits(&prompt(130), 50)
    };
    assert_eq!(logits(130)?, logits(4000)?);
    Ok(())
}

#[test]
fn a_matmul_row_has_the_same_bits_alone_and_in_any_batch() -> Result<()> {
    let (rows, weight) =
        (uniform(0, &[200, 300], 1.0), uniform(1, &[50, 300], 1.0).to_dtype(DType::BF16)?);
    for device in every_device() {
        let first_row = |batch: usize| {
            let a = Tensor::new([batch, 300], &rows.values::<f32>()?[..batch * 300])?;
            Ok(device.eval(
                "matmul",
                &[a, weight.clone()],
                &Attrs::new().with("transpose_b", true),
            )?[0]
                .bytes()[..200]
                .to_vec())
        };
        let alone: Result<_> = first_row(1);
        [2, 6, 7, 8, 13, 33, 200]
            .into_iter()
            .for_each(|batch| assert_eq!(first_row(batch), alone, "{device}, batch of {batch}"));
    }
    Ok(())
}

#[test]
fn a_caller_that_flushes_subnormals_and_rounds_down_changes_nothing() -> Result<()> {
    let (a, b) = (uniform(0, &[64, 300], 1e-20), uniform(1, &[300, 64], 1e-20));
    // Threads are started, graphs built and models loaded inside the caller's mode.
    let run = |backend: &str, options: DeviceOptions| -> Result<_> {
        let (device, mut g) = (Device::open_with(backend, &options)?, Graph::new());
        let (a, b) = (g.constant(a.clone()), g.constant(b.clone()));
        let product = g.matmul(a, b)?;
        let mixed = g.causal_attention(a, a, product)?;
        g.output("product", product).and_then(|()| g.output("mixed", mixed))?;
        let options = GenerateOptions::new()
            .max_tokens(5)
            .sampling(Sampling::temperature(0.7).top_p(0.9))
            .hash(true);
        let tokens = Model::load("random:tiny", &device)?
            .conversation()
            .complete(&prompt(9), &options)?
            .collect::<Result<Vec<_>>>()?;
        Ok((device.compile(&g)?.run(&[])?, g.hash()?, tokens))
    };
    let expected = run("reference", DeviceOptions::new())?;
    assert!(expected.0[0].values::<f32>()?.iter().all(|x| x.is_subnormal()));
    assert_eq!(with_hostile_mode(|| run("reference", DeviceOptions::new()))?, expected);
    assert_eq!(
        with_hostile_mode(|| run("cpu", DeviceOptions::new().with("threads", 3)))?,
        expected
    );
    Ok(())
}
