//! The backend as a program gets it: by linking the crate, and asking for `vault-demo` by name.

use isobit::conformance::Suite;
use isobit::models::{GenerateOptions, Message, Model};
use isobit::{Attrs, Device, DeviceOptions, ErrorKind, Hash, Result, Sampling, Tensor};
// A crate that is never named is not linked, and so registers nothing.
use isobit_example_backend as _;

fn open(option: &str, value: &str) -> Result<Device> {
    Device::open_with("vault-demo", &DeviceOptions::new().with(option, value))
}

#[test]
#[ignore = "slow; scripts/matrix runs the same suite on the plug-in"]
fn it_conforms() -> Result<()> {
    let report = Suite::new().backend("vault-demo").run()?;
    assert!(report.is_complete_pass(), "{report}");
    Ok(())
}

#[test]
fn it_gives_the_contracts_pinned_hashes() -> Result<()> {
    let report = Suite::new().backend("vault-demo").case("pinned-hashes").run()?;
    assert!(report.is_complete_pass(), "{report}");
    Ok(())
}

#[test]
fn a_model_generates_the_bits_that_it_does_on_cpu() -> Result<()> {
    let generate = |backend| -> Result<Hash> {
        let model = Model::load("random:tiny", &Device::open(backend)?)?;
        let sampling = Sampling::temperature(0.7).top_p(0.9);
        let options = GenerateOptions::new().max_tokens(20).sampling(sampling).seed(1).hash(true);
        let mut conversation = model.conversation();
        let mut reply = conversation.chat(&[Message::user("Hello")], &options)?;
        reply.text()?;
        Ok(reply.hash().expect("hashing was asked for"))
    };
    assert_eq!(generate("vault-demo")?, generate("cpu")?);
    Ok(())
}

#[test]
fn memory_is_limited_and_given_back() -> Result<()> {
    let device = open("memory", "1")?;
    let negate = |n| device.eval("neg", &[Tensor::new([n], &vec![1.0f32; n])?], &Attrs::new());

    let error = negate(1 << 20).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Device);
    assert!(error.to_string().contains("a limit of 1 MiB; raise the `memory` option"), "{error}");

    // Each of these fits only if the one before was freed.
    for _ in 0..3 {
        negate(100_000)?;
    }
    Ok(())
}

#[test]
fn wrong_options_are_refused() {
    for (option, value, message) in [
        ("threads", "2", "there is no option `threads`"),
        ("memory", "lots", "`memory` takes a whole number of MiB, not `lots`"),
    ] {
        let error = open(option, value).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(error.to_string().contains(message), "{error}");
    }
}
