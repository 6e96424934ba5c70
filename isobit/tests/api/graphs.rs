use isobit::extend::Registry;
use isobit::{
    Attrs, CompileOptions, DType, Device, DeviceOptions, Graph, Ops, Random, Result, Sampling,
    State, Tensor, random_key,
};

use crate::{assert_error, cpu, uniform};

#[test]
fn a_shape_error_names_the_op_and_the_shapes_and_leaves_the_graph_whole() -> Result<()> {
    let mut g = Graph::new();
    let (a, b) = (g.input("a", DType::F16, [4, 16])?, g.input("b", DType::F32, [32, 8])?);
    let before = g.hash()?;
    assert_error(g.matmul(a, b), "matmul: inner sizes differ, [4, 16] × [32, 8]");
    assert_error(
        g.add(a, b),
        "add: sizes 16 and 8 do not broadcast; the inputs are f16[4, 16], f32[32, 8]",
    );
    assert_error(g.softmax(a, 2), "softmax: axis 2 is out of range for 2 axes");
    assert_error(g.op("sum", &[a], &Attrs::new().with("axes", 0)), "unknown attribute `axes`");
    assert_error(g.reshape(a, &[7]), "64 values do not fit shape [7]");
    assert_error(g.broadcast_to(a, &[1 << 30, 4, 16]), "at most 2147483647 elements");
    assert_error(g.input("a", DType::F32, []), "already has the input `a`");
    assert_error(Graph::new().exp(a), "another graph");
    assert_eq!(g.hash()?, before);
    Ok(())
}

#[test]
fn no_call_panics_and_the_backends_agree_on_any_that_builds() -> Result<()> {
    let (reference, cpu, mut random) = (Device::open("reference")?, cpu(), Random::new(0, 0));
    let values = [
        "0",
        "1",
        "-1",
        "2",
        "-3",
        "0,1",
        "1,0",
        "",
        "2,-1",
        "true",
        "0.5",
        "nan",
        "f16",
        "i32",
        "bool",
        "9223372036854775807",
        "-9223372036854775808",
    ];
    let mut built = 0;
    for op in Registry::linked()?.ops() {
        for _ in 0..1500 {
            let base: Vec<usize> =
                (0..random.below(5)).map(|_| [0, 1, 1, 2, 2, 2, 4][random.below(7)]).collect();
            let inputs =
                (0..(op.arity().start() + random.below(2)).min(*op.arity().end())).map(|_| {
                    let dtype = DType::PLAIN[[0, 0, 0, 0, 3, 3, 1, 2, 4][random.below(9)]];
                    let shape = &base[random.below(2) * random.below(base.len() + 1)..];
                    Tensor::filled_by(isobit::TensorType::new(dtype, shape)?, |bytes| {
                        bytes.chunks_mut(4).for_each(|word| word[0] = random.below(2) as u8);
                        Ok(())
                    })
                });
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            let mut attrs = Attrs::new();
            for spec in op.attributes() {
                if random.below(2) == 0 {
                    attrs = attrs.with(spec.name(), values[random.below(values.len())]);
                }
            }
            let [expected, got] =
                [&reference, &cpu].map(|device| device.eval(op.name(), &inputs, &attrs));
            assert_eq!(got, expected, "{} {attrs} on {inputs:?}", op.name());
            built += usize::from(got.is_ok());
        }
    }
    assert!(built > 10_000, "only {built} calls were valid");
    Ok(())
}

/// Adds its input into row `at` of a state, in place.
fn recorder(rows: usize) -> Result<Graph> {
    let mut g = Graph::new();
    let (log, at) = (g.state("log", DType::F32, [4, 2])?, g.input("at", DType::I32, [])?);
    let new = g.input("new", DType::F32, [rows, 2])?;
    let next = g.write(log, new, at, 0)?;
    g.assign(log, next)?;
    Ok(g)
}

#[test]
fn programs_share_state_and_update_it_in_place() -> Result<()> {
    let (device, other) = (cpu(), cpu());
    let state = State::new(&device);
    for (rows, at, values) in [(2, 0, &[1.0, 2.0, 3.0, 4.0][..]), (1, 3, &[5.0, 6.0])] {
        let program = device.compile(&recorder(rows)?)?;
        assert_eq!(program.plan().kernels().collect::<Vec<_>>(), ["cpu/write"]);
        let mut instance = program.bind(&state)?;
        assert_error(instance.step(), "input `at` has not been set");
        instance.set_values("at", &[at]).and_then(|()| instance.set_values("new", values))?;
        assert_error(
            instance.set_values("at", &[4]),
            "input `at`: write: position 4 is out of range",
        );
        assert_error(instance.set_values("new", &[0.0; 9]), "not 9 values");
        instance.step()?;
        assert_error(program.bind(&State::new(&other)), "another device");
    }
    assert_eq!(state.get("log")?.values::<f32>()?, [1.0, 2.0, 3.0, 4.0, 0.0, 0.0, 5.0, 6.0]);
    assert_error(state.set("log", &Tensor::scalar(1.0)), "state `log` is f32[4, 2], not f32[]");
    Ok(())
}

#[test]
fn states_change_at_once() -> Result<()> {
    let mut g = Graph::new();
    let (a, b) = (g.state("a", DType::I32, [])?, g.state("b", DType::I32, [])?);
    g.assign(a, b).and_then(|()| g.assign(b, a)).and_then(|()| g.output("old a", a))?;
    let mut instance = cpu().compile(&g)?.instance()?;
    assert_error(instance.state().set("A", &Tensor::scalar(7)), "there is no state `A`");
    instance.state().set("a", &Tensor::scalar(7))?;
    instance.step()?;
    assert_eq!(
        [instance.state().get("a")?, instance.state().get("b")?, instance.get("old a")?],
        [0, 7, 7].map(Tensor::scalar)
    );
    Ok(())
}

fn chain(len: usize) -> Result<Graph> {
    let mut g = Graph::new();
    let x = g.constant(uniform(0, &[1000], 1.0));
    g.set_label("chain");
    let y = (0..len).try_fold(x, |x, _| g.tanh(x))?;
    g.output("y", y).map(|()| g)
}

#[test]
fn a_chain_takes_two_buffers_and_its_plan_names_the_kernels() -> Result<()> {
    let program =
        cpu().compile_with(&chain(50)?, &isobit::CompileOptions::new().pin("cpu/tanh"))?;
    assert_eq!(program.plan().arena_bytes(), 8000);
    let line = program
        .plan()
        .to_string()
        .lines()
        .nth(2)
        .unwrap()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    assert_eq!(line, "1 cpu/tanh %1 = %0 tanh(f32[1000]) -> f32[1000] [chain]");
    assert_error(
        cpu().compile_with(&chain(1)?, &CompileOptions::new().pin("cpu/nothing")),
        "cannot pin `cpu/nothing`",
    );
    Ok(())
}

#[test]
fn no_hash_in_a_trace_depends_on_the_device_or_the_compiler() -> Result<()> {
    let (graph, options) = (chain(3)?, CompileOptions::new().trace_nodes(true));
    let trace = |device: Device, options: &CompileOptions| {
        device.compile_with(&graph, options)?.instance()?.step_traced()
    };
    let fused = trace(cpu(), &options)?;
    assert_eq!((fused.nodes.len(), &*fused.ops[0].op, fused.ops[0].launches), (3, "tanh", 3));
    assert_eq!(fused.nodes[2].hashes, [fused.outputs[0].1]);
    for other in [
        trace(Device::open("reference")?, &options)?,
        trace(cpu(), &options.clone().primitives_only(true))?,
    ] {
        assert_eq!(
            (&other.graph, &other.outputs, &other.nodes),
            (&fused.graph, &fused.outputs, &fused.nodes)
        );
        let names: Vec<_> = other.ops.iter().map(|op| op.op.as_str()).collect();
        assert!(names == ["tanh", "(between launches)"] && other.ops[0].launches > 3);
    }
    assert_ne!(chain(4)?.hash()?, fused.graph);
    Ok(())
}

#[test]
fn billions_of_queries_with_nothing_to_compute_cost_nothing() -> Result<()> {
    let empty = |rows: usize| Tensor::new::<f32>([rows, 0], &[]);
    let outputs = cpu().eval(
        "attention",
        &[empty(i32::MAX as usize)?, empty(1)?, empty(1)?],
        &Attrs::new(),
    )?;
    assert_eq!(outputs, [empty(i32::MAX as usize)?]);
    Ok(())
}

#[test]
fn device_options_are_checked() {
    let open = |name, value| Device::open_with("cpu", &DeviceOptions::new().with(name, value));
    assert_error(open("threads", "0"), "`threads` must be from 1");
    assert_error(open("isa", "sse"), "unknown ISA `sse`");
    assert_error(open("thread", "2"), "there is no option `thread`");
    assert_error(Device::open("tpu"), "there is no backend `tpu`");
}

#[test]
fn sampling_follows_temperature_then_top_k_then_top_p() -> Result<()> {
    const DRAWS: usize = 20_000;
    let logits = Tensor::new([DRAWS, 4], &[0.0, 2.0, 1.0, -1.0].repeat(DRAWS))?;
    let keys = Tensor::new(
        [DRAWS, 4],
        &(0..DRAWS as u32).flat_map(|position| random_key(9, 0, position)).collect::<Vec<_>>(),
    )?;
    for (sampling, expected) in [
        (Sampling::greedy(), [0.0, 1.0, 0.0, 0.0]),
        (Sampling::temperature(1.0), [0.0871, 0.6439, 0.2369, 0.0321]),
        (Sampling::temperature(2.0).top_k(3), [0.1863, 0.5065, 0.3072, 0.0]),
        // The two likeliest hold 0.81 after top-k, but 0.73 before it.
        (Sampling::temperature(2.0).top_k(3).top_p(0.8), [0.0, 0.6225, 0.3775, 0.0]),
        (Sampling::temperature(1e-40), [0.0, 1.0, 0.0, 0.0]),
    ] {
        let mut g = Graph::new();
        let (logits, keys) = (g.constant(logits.clone()), g.constant(keys.clone()));
        let tokens = g.sample(logits, keys, sampling)?;
        g.output("tokens", tokens)?;
        let tokens = cpu().compile(&g)?.run(&[])?.remove(0);
        for (token, p) in (0..).zip::<[f64; 4]>(expected) {
            let share = tokens.values::<i32>()?.iter().filter(|&&drawn| drawn == token).count()
                as f64
                / DRAWS as f64;
            assert!(
                (share - p).abs() <= 4.0 * (p * (1.0 - p) / DRAWS as f64).sqrt(),
                "{sampling:?}: token {token} has {share}"
            );
        }
    }
    Ok(())
}

/// The hash was computed in Python, from the layout on the contract page.
#[test]
fn a_rewritten_graph_has_the_hash_that_the_contract_gives() -> Result<()> {
    let mut g = Graph::new();
    let (x, state) = (g.input("x", DType::F32, [2, 3])?, g.state("s", DType::F32, [2, 3])?);
    let two = g.scalar(2.0);
    let doubled = g.mul(x, two)?;
    let y = g.softmax(doubled, 0)?;
    g.output("y", y)?;
    g.assign(state, y)?;
    assert_eq!(
        g.hash()?.to_string(),
        "3b491f4a9af34b92796c4fb58213b13317ffbe7723982c1bea0f1c07451d6d77"
    );
    Ok(())
}

#[test]
fn an_input_that_is_given_twice_is_refused() -> Result<()> {
    let (mut g, x) = (Graph::new(), Tensor::scalar(1));
    g.input("x", DType::I32, [])?;
    assert_error(cpu().compile(&g)?.run(&[("x", &x), ("x", &x)]), "input `x` is given twice");
    Ok(())
}
