//! ONNX models. `conformance/onnx` checks each op against the `onnx` package's own cases.

use std::path::Path;

use isobit::models::{Receipt, VerifyOptions};
use isobit::onnx::{OnnxModel, Session, SessionOptions};
use isobit::{Attrs, Device, ErrorKind, Result, Tensor};

use crate::onnx_file::*;
use crate::{assert_error, cpu, every_device, mutations, uniform};

fn session(file: Vec<u8>, device: &Device) -> Result<Session> {
    Ok(Session::new(&OnnxModel::from_bytes(file)?, device, &SessionOptions::new()))
}

/// A model from `x` to `y`, which are both of this type.
fn x_to_y(element: i64, initializers: &[Message], nodes: &[Message]) -> Message {
    graph(&[value("x", element, "?")], initializers, nodes, &[value("y", element, "?")])
}

fn run(file: Vec<u8>, x: &Tensor) -> Result<Tensor> {
    Ok(session(file, &cpu())?.run(&[("x", x)])?.remove(0))
}

fn vector(values: &[f32]) -> Tensor {
    Tensor::new([values.len()], values).unwrap()
}

#[test]
fn a_model_has_the_same_bits_on_every_device_and_a_row_alone_or_in_a_batch() -> Result<()> {
    let images = uniform(0, &[3, 2, 9, 21], 2.0);
    let expected = session(classifier(), &cpu())?.run(&[("x", &images)])?;
    let last = Tensor::new([1, 2, 9, 21], &images.values::<f32>()?[2 * 2 * 9 * 21..])?;
    for device in every_device() {
        let session = session(classifier(), &device)?;
        assert_eq!(session.run(&[("x", &images)])?, expected, "{device}");
        let alone = session.run(&[("x", &last)])?;
        assert_eq!(alone[0].bytes(), &expected[0].bytes()[2 * 3 * 4..], "{device}");
    }
    Ok(())
}

#[test]
fn threads_share_a_session_whose_cache_is_bounded() -> Result<()> {
    let model = OnnxModel::from_bytes(classifier())?;
    let small = Session::new(&model, &cpu(), &SessionOptions::new().max_programs(2));
    let reference = session(classifier(), &Device::open("reference")?)?;
    std::thread::scope(|scope| {
        for thread in 0..3 {
            let (small, reference) = (&small, &reference);
            scope.spawn(move || {
                for step in 0..8 {
                    let x = uniform(thread, &[1, 2, 3, 2 + (step + thread as usize) % 4], 1.0);
                    assert_eq!(
                        small.run(&[("x", &x)]).unwrap(),
                        reference.run(&[("x", &x)]).unwrap()
                    );
                }
            });
        }
    });
    assert!(format!("{small:?}").contains("2 programs"), "{small:?}");
    Ok(())
}

#[test]
fn a_new_shape_does_not_read_the_weights_again() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let nodes = [node("turned = Transpose w"), node("h = MatMul x turned"), node("y = MatMul h w")];
    let path = folder.path().join("m.onnx");
    let weight = external("w", &[200, 200], "w.bin", 0);
    std::fs::write(&path, model(18, x_to_y(FLOAT, &[weight], &nodes), &[])).unwrap();
    std::fs::write(folder.path().join("w.bin"), uniform(0, &[200, 200], 1.0).bytes()).unwrap();

    let session =
        Session::new(&OnnxModel::open(&path)?, &cpu(), &SessionOptions::new().max_programs(1));
    let one = session.run(&[("x", &uniform(1, &[1, 200], 1.0))])?;
    std::fs::write(folder.path().join("w.bin"), b"").unwrap();
    let many = session.run(&[("x", &uniform(1, &[30, 200], 1.0))])?;
    assert_eq!(one[0].bytes(), &many[0].bytes()[..800]);
    Ok(())
}

#[test]
fn an_input_that_decides_a_shape_gets_a_program_for_each_value() -> Result<()> {
    let inputs = [value("x", FLOAT, "6"), value("shape", INT64, "2")];
    let graph = graph(&inputs, &[], &[node("y = Reshape x shape")], &[value("y", FLOAT, "?")]);
    let session = session(model(18, graph, &[]), &cpu())?;
    let x = uniform(0, &[6], 1.0);
    for (given, expected) in [([2, 3], [2, 3]), ([-1, 2], [3, 2]), ([2, 3], [2, 3])] {
        let outputs = session.run(&[("x", &x), ("shape", &Tensor::new([2], &given)?)])?;
        assert_eq!(outputs[0].shape(), expected);
    }
    Ok(())
}

#[test]
fn if_takes_the_branch_that_the_shapes_decide() -> Result<()> {
    let branch = |text: &str| subgraph(graph(&[], &[], &[node(text)], &[value("z", FLOAT, "?")]));
    let nodes = [
        node("size = Size x"),
        node("is_pair = Equal size two"),
        node("y = If is_pair")
            .with("then_branch", branch("z = Neg x"))
            .with("else_branch", branch("z = Add x x")),
    ];
    let session =
        session(model(18, x_to_y(FLOAT, &[integers("two", &[], &[2])], &nodes), &[]), &cpu())?;
    assert_eq!(session.run(&[("x", &vector(&[1.0, 2.0]))])?, [vector(&[-1.0, -2.0])]);
    assert_eq!(session.run(&[("x", &vector(&[3.0]))])?, [vector(&[6.0])]);
    Ok(())
}

#[test]
fn each_call_of_a_function_has_its_own_attributes() -> Result<()> {
    let inner = function("Inner", &[node("y = Softmax x").with("axis", reference("axis"))]);
    let outer = function("Outer", &[node("y = local.Inner x").with("axis", reference("axis"))]);
    let nodes = [node("h = local.Outer x").with("axis", int(0)), node("y = local.Outer h")];
    let x = uniform(0, &[2, 3], 3.0);
    let down = cpu().eval("softmax", std::slice::from_ref(&x), &Attrs::new().with("axis", 0))?;
    let across = cpu().eval("softmax", &down, &Attrs::new())?;
    assert_eq!(run(model(18, x_to_y(FLOAT, &[], &nodes), &[inner, outer]), &x)?, across[0]);
    Ok(())
}

#[test]
fn a_sequence_is_split_read_and_joined() -> Result<()> {
    let nodes = [
        node("columns = SplitToSequence x").with("axis", int(1)).with("keepdims", int(0)),
        node("last = SequenceAt columns back"),
        node("longer = SequenceInsert columns last front"),
        node("y = ConcatFromSequence longer").with("axis", int(0)).with("new_axis", int(1)),
    ];
    let places = [integers("back", &[], &[-1]), integers("front", &[], &[0])];
    let x = Tensor::new([2, 2], &[1.0, 2.0, 3.0, 4.0])?;
    let y = run(model(18, x_to_y(FLOAT, &places, &nodes), &[]), &x)?;
    assert_eq!(y, Tensor::new([3, 2], &[2.0, 4.0, 1.0, 3.0, 2.0, 4.0])?);

    let misused = [nodes[0].clone(), node("y = Clip x columns")];
    assert_error(
        run(model(18, x_to_y(FLOAT, &[], &misused), &[]), &x),
        "a sequence is not supported here",
    );
    Ok(())
}

#[test]
#[allow(clippy::disallowed_methods, reason = "the platform's sine is the independent source")]
fn float64_inside_a_model_keeps_its_precision() -> Result<()> {
    let rates = [1_000_000.1f64, -0.3];
    let initializers = [
        tensor("rates", DOUBLE, &[2]).bytes(10, rates.map(f64::to_le_bytes).as_flattened()),
        integers("flat", &[1], &[-1]),
    ];
    let mut nodes = vec![
        node("wide = Cast x").with("to", int(DOUBLE)),
        node("angles = Einsum wide rates").with("equation", text("i,j->ji")),
        node("sines = Sin angles"),
        node("row = Reshape sines flat"),
        node("y = Cast row").with("to", int(FLOAT)),
    ];
    let session = session(model(18, x_to_y(FLOAT, &initializers, &nodes), &[]), &cpu())?;
    for x in [[1.0, 7.0], [3.0, 0.5]] {
        let expected = rates.map(|rate| x.map(|x| (f64::from(x) * rate).sin() as f32));
        assert_eq!(session.run(&[("x", &vector(&x))])?, [vector(expected.as_flattened())]);
    }

    nodes[1] = node("angles = MatMul wide rates");
    let dot_product = model(18, x_to_y(FLOAT, &initializers, &nodes), &[]);
    assert_error(run(dot_product, &vector(&[1.0, 2.0])), "only an outer product");
    Ok(())
}

#[test]
fn a_float_that_is_only_tested_in_float64_needs_one_program() -> Result<()> {
    let nodes = [
        node("wide = Cast x").with("to", int(DOUBLE)),
        node("test = IsInf wide"),
        node("y = Cast test").with("to", int(FLOAT)),
    ];
    let session = session(model(18, x_to_y(FLOAT, &[], &nodes), &[]), &cpu())?;
    assert_eq!(session.run(&[("x", &vector(&[f32::MAX]))])?, [vector(&[0.0])]);
    assert_eq!(session.run(&[("x", &vector(&[f32::INFINITY]))])?, [vector(&[1.0])]);
    assert!(format!("{session:?}").contains("1 programs"), "{session:?}");
    Ok(())
}

#[test]
fn nearest_resizing_by_a_fraction_takes_the_pixels_that_pytorch_does() -> Result<()> {
    let resize = [node("y = Resize x  scale")
        .with("coordinate_transformation_mode", text("asymmetric"))
        .with("nearest_mode", text("floor"))];
    let x = vector(&Vec::from_iter((0..12u8).map(f32::from)));
    let cases: [(f32, &[f32]); 2] = [
        (1.0 / 3.0, &[0.0, 3.0, 6.0, 9.0]),
        (2.0 / 3.0, &[0.0, 1.0, 3.0, 4.0, 6.0, 7.0, 9.0, 10.0]),
    ];
    for (scale, expected) in cases {
        let graph = x_to_y(FLOAT, &[floats("scale", &[1], &[scale])], &resize);
        assert_eq!(run(model(18, graph, &[]), &x)?, vector(expected));
    }
    Ok(())
}

#[test]
fn a_failure_mentions_axes_of_one_name_that_differ() -> Result<()> {
    let inputs = [value("a", FLOAT, "n"), value("b", FLOAT, "n")];
    let graph = graph(&inputs, &[], &[node("y = Add a b")], &[value("y", FLOAT, "n")]);
    let outcome = session(model(18, graph, &[]), &cpu())?
        .run(&[("a", &vector(&[0.0; 2])), ("b", &vector(&[0.0; 3]))]);
    assert_error(outcome, "the axis `n` is 2 in the input `a`, but 3 in `b`");
    Ok(())
}

#[test]
fn an_initializer_is_the_default_of_an_input_of_its_name() -> Result<()> {
    let inputs = [value("x", FLOAT, "1"), value("b", FLOAT, "1")];
    let graph = graph(
        &inputs,
        &[floats("b", &[1], &[5.0])],
        &[node("y = Add x b")],
        &[value("y", FLOAT, "1")],
    );
    let session = session(model(9, graph, &[]), &cpu())?;
    let one = vector(&[1.0]);
    assert_eq!(session.run(&[("x", &one)])?, [vector(&[6.0])]);
    assert_eq!(session.run(&[("x", &one), ("b", &one)])?, [vector(&[2.0])]);
    Ok(())
}

#[test]
fn an_int64_result_that_needs_more_than_32_bits_is_an_error() -> Result<()> {
    let squares = || model(18, x_to_y(INT64, &[], &[node("y = Mul x x")]), &[]);
    assert_eq!(run(squares(), &Tensor::new([1], &[46_340])?)?.values::<i32>()?, [2_147_395_600]);
    assert_error(
        run(squares(), &Tensor::new([1], &[65_536])?),
        "node Mul `y`: an integer result does not fit",
    );
    Ok(())
}

#[test]
fn wrong_inputs_are_refused_by_name() -> Result<()> {
    let session = session(classifier(), &cpu())?;
    let x = uniform(0, &[1, 2, 3, 3], 1.0);
    assert_error(session.run(&[]), "not given: `x`: float32[batch, 2, height, width]");
    assert_error(session.run(&[("x", &x), ("mask", &x)]), "no input `mask`");
    assert_error(session.run(&[("x", &x), ("x", &x)]), "`x` is given twice");
    assert_error(session.run(&[("x", &uniform(0, &[1, 3, 3, 3], 1.0))]), "the shape [1, 3, 3, 3]");
    assert_error(session.run(&[("x", &Tensor::new([1, 2, 1, 1], &[1, 2])?)]), "integer values");
    assert_error(session.run(&[("x", &uniform(0, &[1, 2, 1, 1], 1.0))]), "node MaxPool `pooled`");
    Ok(())
}

#[test]
fn one_error_lists_all_that_a_model_needs() {
    let hidden = subgraph(graph(&[], &[], &[node("z = Det x")], &[]));
    let nodes = [
        node("a = Loop x"),
        node("b = Loop x"),
        node("c = com.microsoft.FusedGemm x"),
        node("d = Relu x").with("alpha", int(1)),
        node("e = If x").with("then_branch", hidden),
        node("f = Cast x").with("to", int(STRING)),
        node("y = local.F x"),
    ];
    let functions =
        [function("F", &[node("y = Scan x")]), function("Unused", &[node("y = Never x")])];
    let error =
        OnnxModel::from_bytes(model(18, x_to_y(FLOAT, &[], &nodes), &functions)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    let message = error.to_string();
    for part in [
        "`Loop` (2 times)",
        "`com.microsoft.FusedGemm`",
        "`alpha` of `Relu`",
        "`Det`",
        "`Scan`",
        "string",
    ] {
        assert!(message.contains(part), "{part}: {message}");
    }
    assert!(!message.contains("Never"), "{message}");
    assert_error(
        OnnxModel::from_bytes(model(99, x_to_y(FLOAT, &[], &[node("y = Relu x")]), &[])),
        "opset 99",
    );
}

/// Opens `folder/model/m.onnx`, which adds two floats of external data to its input, and runs it on zeros.
fn add_external(folder: &Path, location: &str, offset: usize) -> Result<Tensor> {
    let graph = x_to_y(FLOAT, &[external("w", &[2], location, offset)], &[node("y = Add x w")]);
    let path = folder.join("model/m.onnx");
    std::fs::write(&path, model(18, graph, &[])).unwrap();
    Ok(Session::load(&path, &cpu())?.run(&[("x", &vector(&[0.0]))])?.remove(0))
}

#[test]
fn external_data_is_read_only_from_inside_the_models_folder() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    std::fs::create_dir_all(root.join("model/parts")).unwrap();
    for file in ["model/parts/w.bin", "secret.bin"] {
        std::fs::write(root.join(file), vector(&[1.0, 2.0, 3.0]).bytes()).unwrap();
    }
    assert_eq!(add_external(root, "parts/w.bin", 4)?, vector(&[2.0, 3.0]));
    assert_error(add_external(root, "parts/w.bin", 8), "is cut off");
    assert_error(add_external(root, "absent.bin", 0), "keep a model's external data beside it");
    assert_error(add_external(root, "../secret.bin", 0), "outside the model's folder");
    assert_error(
        add_external(root, root.join("secret.bin").to_str().unwrap(), 0),
        "outside the model's folder",
    );
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(root.join("secret.bin"), root.join("model/link.bin")).unwrap();
        assert_error(add_external(root, "link.bin", 0), "outside the model's folder");
    }
    let bytes = std::fs::read(root.join("model/m.onnx")).unwrap();
    assert_error(OnnxModel::from_bytes(bytes), "must be opened from its file");
    Ok(())
}

#[test]
fn external_data_must_have_its_checksum_and_a_printable_name() {
    let folder = tempfile::tempdir().unwrap();
    let open = |weight: Message| {
        let graph = x_to_y(FLOAT, &[weight], &[node("y = Add x w")]);
        std::fs::write(folder.path().join("m.onnx"), model(18, graph, &[])).unwrap();
        OnnxModel::open(folder.path().join("m.onnx"))
    };
    std::fs::write(folder.path().join("w.bin"), "abcd").unwrap();
    let with_checksum =
        |sum: &str| external("w", &[1], "./w.bin", 0).bytes(13, entry("checksum", sum));
    assert!(open(with_checksum("81fe8bfe87576c3ecb22426f8e57847382917acf")).is_ok());
    assert_error(open(with_checksum(&"0".repeat(40))), "does not have its `checksum`");
    assert_error(open(external("w", &[1], "\u{1b}[2J\n", 0)), "unprintable name `\\u{1b}[2J\\n`");
}

#[test]
fn a_cube_is_the_same_whether_or_not_its_exponent_is_one_constant() -> Result<()> {
    let nodes =
        [node("shape = Shape x"), node("powers = Expand three shape"), node("y = Pow x powers")];
    let session =
        session(model(18, x_to_y(FLOAT, &[floats("three", &[], &[3.0])], &nodes), &[]), &cpu())?;
    let x = uniform(0, &[100], 9.0);
    let together = session.run(&[("x", &x)])?.remove(0);
    for (&x, &cube) in x.values::<f32>()?.iter().zip(together.values::<f32>()?) {
        assert_eq!(session.run(&[("x", &vector(&[x]))])?, [vector(&[cube])]);
    }
    Ok(())
}

#[test]
fn a_convolution_without_a_kernel_unfolds_a_bounded_part_of_a_large_image() -> Result<()> {
    use isobit::{DType, Graph, Ops, Window};

    let mut g = Graph::new();
    let x = g.input("x", DType::F32, [1, 64, 512, 512])?;
    let weight = g.input("w", DType::F32, [1, 64, 3, 3])?;
    let y = g.conv(x, weight, &Window::new().padding(&[1]), 1)?;
    g.output("y", y)?;
    let plan = Device::open("reference")?.plan(&g, &isobit::CompileOptions::new())?;
    // The image is 64 MiB, and unfolded it would be 576.
    assert!(plan.arena_bytes() < 256 << 20, "{}", plan.arena_bytes());
    Ok(())
}

#[test]
fn an_absurd_model_is_refused_at_a_limit() {
    let x = vector(&[1.0]);
    let call = [node("y = local.F0 x")];
    let recursive = [function("F0", &call)];
    assert_error(run(model(18, x_to_y(FLOAT, &[], &call), &recursive), &x), "more than 64 deep");

    // Each function calls the next one twice, which makes 2^40 calls.
    let doubling = |level: usize| {
        let next = if level < 40 { format!("local.F{}", level + 1) } else { "Identity".into() };
        function(
            &format!("F{level}"),
            &[node(&format!("h = {next} x")), node(&format!("y = {next} h"))],
        )
    };
    let functions: Vec<_> = (0..=40).map(doubling).collect();
    assert_error(run(model(18, x_to_y(FLOAT, &[], &call), &functions), &x), "which is the limit");

    let mut nested = x_to_y(FLOAT, &[], &[]);
    for _ in 0..1000 {
        nested = x_to_y(FLOAT, &[], &[node("y = If x").with("then_branch", subgraph(nested))]);
    }
    assert_error(run(model(18, nested, &[]), &x), "more than 32 deep");

    let bounds =
        [integers("zero", &[], &[0]), integers("end", &[], &[1 << 24]), integers("one", &[], &[1])];
    let tables: Vec<_> =
        (0..100).map(|number| node(&format!("t{number} = Range zero end one"))).collect();
    assert_error(run(model(18, x_to_y(FLOAT, &bounds, &tables), &[]), &x), "which is the limit");

    let axes = [integers("axes", &[16], &Vec::from_iter(0..16))];
    let deep = [node("wide = Cast x").with("to", int(DOUBLE)), node("y = Unsqueeze wide axes")];
    assert_error(run(model(18, x_to_y(FLOAT, &axes, &deep), &[]), &x), "more than 16 axes");

    let huge = [integers("shape", &[2], &[1 << 30, 1 << 30])];
    assert_error(
        run(model(18, x_to_y(FLOAT, &huge, &[node("y = Expand x shape")]), &[]), &x),
        "too large",
    );
    let empty = [tensor("w", FLOAT, &[1 << 30])];
    assert_error(run(model(18, x_to_y(FLOAT, &empty, &[]), &[]), &x), "but it has 0");
}

#[test]
fn no_damaged_file_causes_a_panic() {
    let whole = classifier();
    let x = uniform(0, &[1, 2, 3, 4], 1.0);
    let device = cpu();
    let attempt = |file: &Vec<u8>| session(file.clone(), &device)?.run(&[("x", &x)]);
    let ran =
        mutations(&whole, whole.len()).take(3000).filter(|file| attempt(file).is_ok()).count();
    assert!((100..2900).contains(&ran), "{ran} ran");
    for len in 0..whole.len() {
        assert!(attempt(&whole[..len].to_vec()).is_err(), "it ran when cut to {len} bytes");
    }
}

#[test]
fn a_receipt_verifies_on_another_device_and_only_with_its_model() -> Result<()> {
    let maker = session(classifier(), &cpu())?;
    let x = uniform(0, &[2, 2, 4, 4], 1.0);
    let outputs = maker.run(&[("x", &x)])?;
    let receipt = Receipt::from_json(&Receipt::of_onnx(&maker, &[("x", &x)], &outputs)?.to_json())?;
    let auditor = session(classifier(), &Device::open("reference")?)?;
    let holds = |receipt: &Receipt, session: &Session| -> Result<bool> {
        Ok(receipt.verify_onnx(session, &VerifyOptions::new())?.verdict.holds())
    };
    assert!(holds(&receipt, &auditor)?);

    let renamed = Message(classifier()).bytes(2, "another producer").0;
    assert!(!holds(&receipt, &session(renamed, &cpu())?)?);
    let other_input = uniform(1, x.shape(), 1.0);
    assert!(!holds(&Receipt::of_onnx(&maker, &[("x", &other_input)], &outputs)?, &auditor)?);
    Ok(())
}
