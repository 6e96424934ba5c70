//! The WGSL printer.
//!
//! Every value is a `u32` or a `bool`. A word becomes an `f32` only as the operand of a float instruction,
//! and a fence is an XOR with a zero that the compiler cannot see, since it comes from the launch.
//!
//! `fma` has a zero of its own. Some compilers split `fma` and fuse it again later, which they would not do
//! once its product had been merged with an equal `mul`.

use std::collections::BTreeSet;

use isobit_gpu_kernels::ir::{Code, FloatOp, Memory, Op, Place, Shader, Statement, Value};

/// The words before the parameters in the uniform buffer: zero, the groups, those in a row of the grid,
/// and zero again.
pub(crate) const HEADER_WORDS: usize = 4;

const MUL_HIGH: &str = "\
fn mul_high(a: u32, b: u32) -> u32 {
  let low = (a & 0xffffu) * (b & 0xffffu);
  let middle = (a >> 16u) * (b & 0xffffu) + (low >> 16u);
  let other = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u);
}
";

/// How buffers that pass the device's binding limit are cut into several bindings.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Paging {
    /// A power of two.
    pub(crate) page_bytes: u64,
    /// For each buffer.
    pub(crate) pages: Vec<u32>,
}

impl Paging {
    pub(crate) fn none(shader: &Shader) -> Self {
        Self { page_bytes: 1 << 32, pages: vec![1; shader.buffers.len()] }
    }
}

/// The words of the uniform buffer that a shader declares.
pub(crate) fn uniform_words(shader: &Shader) -> usize {
    HEADER_WORDS + shader.param_words().next_multiple_of(4)
}

/// Binding 0 is the uniform buffer. The buffers' pages follow in order.
pub(crate) fn print(shader: &Shader, paging: &Paging) -> String {
    let mut p = Printer { shader, paging, text: String::new(), depth: 0 };
    p.line(format!("// {}", shader.name));
    p.line(format!(
        "@group(0) @binding(0) var<uniform> launch: array<vec4<u32>, {}>;",
        uniform_words(shader) / 4
    ));
    p.declare_buffers();
    for (i, memory) in shader.shared.iter().enumerate() {
        let len = if holds_quads(memory) { memory.words / 4 } else { memory.words };
        p.line(format!("var<workgroup> s{i}: array<{}, {len}>;", element(memory)));
    }
    p.define_functions();

    p.line(format!("@compute @workgroup_size({})", shader.threads));
    p.block("fn main(@builtin(workgroup_id) cell: vec3<u32>, @builtin(local_invocation_index) thread: u32)", |p| {
        p.line("let zero = launch[0].x;");
p.line("let fma_zero = launch[0].w;");
        p.line("let group = cell.y * launch[0].z + cell.x;");
        p.line("if group >= launch[0].y { return; }");
        for i in 0..shader.params as usize {
            p.line(format!("let p{i} = launch[{}][{}];", (HEADER_WORDS + i) / 4, i % 4));
        }
        p.statements(&shader.code.body);
    });
    p.text
}

/// A store to one part of a vector may write all of it, so such memory is declared as words.
fn holds_quads(memory: &Memory) -> bool {
    memory.has_quads && !memory.written
}

fn element(memory: &Memory) -> &'static str {
    if holds_quads(memory) { "vec4<u32>" } else { "u32" }
}

fn value(value: &Value) -> String {
    match *value {
        Value::Word(word) if word < 4096 => format!("{word}u"),
        Value::Word(word) => format!("{word:#x}u"),
        Value::Bool(truth) => truth.to_string(),
        Value::Register(register) => format!("r{register}"),
        Value::Param(param) => format!("p{param}"),
        Value::Thread => "thread".into(),
        Value::Group => "group".into(),
    }
}

fn expression(op: Op, args: &[Value]) -> String {
    let x: Vec<_> = args.iter().map(value).collect();
    let infix = |operator: &str| format!("{} {operator} {}", x[0], x[1]);
    let call = |function: &str| format!("{function}({})", x.join(", "));
    match op {
        Op::Copy => x[0].clone(),
        Op::Add => infix("+"),
        Op::Sub => infix("-"),
        Op::Mul => infix("*"),
        Op::MulHigh => call("mul_high"),
        Op::Div => infix("/"),
        Op::Min => call("min"),
        Op::Max => call("max"),
        Op::And | Op::Both => infix("&"),
        Op::Or | Op::Either => infix("|"),
        Op::Xor => infix("^"),
        Op::ShiftLeft => infix("<<"),
        Op::ShiftRight => infix(">>"),
        Op::ShiftRightSigned => format!("u32(i32({}) >> {})", x[0], x[1]),
        Op::LeadingZeros => call("countLeadingZeros"),
        Op::Equal => infix("=="),
        Op::Less => infix("<"),
        Op::LessSigned => format!("i32({}) < i32({})", x[0], x[1]),
        Op::Not => format!("!{}", x[0]),
        Op::Select => format!("select({}, {}, {})", x[2], x[1], x[0]),
        Op::Table => format!("launch[({0} >> 2u) + {1}u][{0} & 3u]", x[0], HEADER_WORDS / 4),
        Op::Float { op, fenced } => float(op, fenced, args),
        Op::Call(routine) => call(routine.name()),
        Op::WidenHalf | Op::Shuffle => unreachable!("no wgpu target has {op:?}"),
    }
}

fn float(op: FloatOp, fenced: bool, args: &[Value]) -> String {
    let fence = if op == FloatOp::Fma { " ^ fma_zero" } else { " ^ zero" };
    // A constant is always fenced, since WGSL refuses one that is not finite.
    let operand = |x: &Value| {
        let fence = if fenced || matches!(x, Value::Word(_)) { fence } else { "" };
        format!("bitcast<f32>({}{fence})", value(x))
    };
    let x: Vec<_> = args.iter().map(operand).collect();
    let result = match op {
        FloatOp::Add => x.join(" + "),
        FloatOp::Mul => x.join(" * "),
        FloatOp::Div => x.join(" / "),
        FloatOp::Fma => format!("fma({})", x.join(", ")),
        FloatOp::Sqrt => format!("sqrt({})", x[0]),
    };
    format!("bitcast<u32>({result})")
}

struct Printer<'a> {
    shader: &'a Shader,
    paging: &'a Paging,
    text: String,
    depth: usize,
}

impl Printer<'_> {
    fn line(&mut self, line: impl AsRef<str>) {
        self.text.extend(std::iter::repeat_n("  ", self.depth).chain([line.as_ref(), "\n"]));
    }

    fn block(&mut self, head: impl AsRef<str>, body: impl FnOnce(&mut Self)) {
        self.line(format!("{} {{", head.as_ref()));
        self.depth += 1;
        body(self);
        self.depth -= 1;
        self.line("}");
    }

    fn declare_buffers(&mut self) {
        let mut binding = 0;
        for (i, (memory, &pages)) in self.shader.buffers.iter().zip(&self.paging.pages).enumerate()
        {
            let (access, element) =
                (if memory.written { "read_write" } else { "read" }, element(memory));
            for page in 0..pages {
                let name = if pages == 1 { format!("b{i}") } else { format!("b{i}_{page}") };
                binding += 1;
                self.line(format!(
                    "@group(0) @binding({binding}) var<storage, {access}> {name}: array<{element}>;"
                ));
            }
            if pages == 1 {
                continue;
            }
            let per_page = self.paging.page_bytes / if holds_quads(memory) { 16 } else { 4 };
            let by_page = |p: &mut Self, action: &dyn Fn(String) -> String| {
                for page in 0..pages {
                    let action = action(format!("b{i}_{page}[i % {per_page}u]"));
                    p.line(format!("if i / {per_page}u == {page}u {{ {action}; }}"));
                }
            };
            self.block(format!("fn load_b{i}(i: u32) -> {element}"), |p| {
                p.line(format!("var x: {element};"));
                by_page(p, &|place| format!("x = {place}"));
                p.line("return x;");
            });
            if memory.written {
                self.block(format!("fn store_b{i}(i: u32, x: {element})"), |p| {
                    by_page(p, &|place| format!("{place} = x"))
                });
            }
        }
    }

    fn define_functions(&mut self) {
        let (mut routines, mut multiplies) = (BTreeSet::new(), false);
        let mut scan = |code: &Code, routines: &mut BTreeSet<_>| {
            code.walk(&mut |statement| match statement {
                Statement::Let { op: Op::Call(routine), .. } => drop(routines.insert(*routine)),
                Statement::Let { op: Op::MulHigh, .. } => multiplies = true,
                _ => {}
            });
        };
        scan(&self.shader.code, &mut routines);
        for routine in routines {
            let function = routine.function();
            scan(&function.code, &mut BTreeSet::new());
            let arguments: Vec<_> = (0..function.arguments).map(|i| format!("p{i}: u32")).collect();
            self.block(format!("fn {}({}) -> u32", routine.name(), arguments.join(", ")), |p| {
                p.statements(&function.code.body);
                p.line(format!("return {};", value(&function.result)));
            });
        }
        if multiplies {
            self.text += MUL_HIGH;
        }
    }

    /// A place's memory, its name, and whether it is in pages.
    fn describe(&self, place: Place) -> (&Memory, String, bool) {
        match place {
            Place::Buffer(i) => {
                (&self.shader.buffers[i], format!("b{i}"), self.paging.pages[i] > 1)
            }
            Place::Shared(i) => (&self.shader.shared[i], format!("s{i}"), false),
        }
    }

    fn load(&mut self, to: &[u32], from: Place, index: &str) {
        let (memory, name, paged) = self.describe(from);
        let at = |index: &str| {
            if paged { format!("load_{name}({index})") } else { format!("{name}[{index}]") }
        };
        let words: Vec<_> = match (holds_quads(memory), to.len()) {
            (false, 1) => vec![at(index)],
            (false, _) => (0..4).map(|word| at(&format!("{index} * 4u + {word}u"))).collect(),
            (true, 1) => vec![format!("{}[{index} & 3u]", at(&format!("{index} >> 2u")))],
            (true, _) => {
                self.line(format!("let q{} = {};", to[0], at(index)));
                (0..4).map(|word| format!("q{}[{word}]", to[0])).collect()
            }
        };
        to.iter().zip(words).for_each(|(to, word)| self.line(format!("let r{to} = {word};")));
    }

    fn statements(&mut self, body: &[Statement]) {
        for statement in body {
            match statement {
                Statement::Let { to, op, args } => {
                    self.line(format!("let r{to} = {};", expression(*op, args)))
                }
                Statement::Declare { to, value: x } => {
                    self.line(format!("var r{to} = {};", value(x)))
                }
                Statement::Assign { to, value: x } => self.line(format!("r{to} = {};", value(x))),
                Statement::Load { to, from, index } => self.load(to, *from, &value(index)),
                Statement::Store { to, index, value: x } => {
                    let ((_, name, paged), index, x) = (self.describe(*to), value(index), value(x));
                    self.line(if paged {
                        format!("store_{name}({index}, {x});")
                    } else {
                        format!("{name}[{index}] = {x};")
                    });
                }
                Statement::If { condition, body } => {
                    self.block(format!("if {}", value(condition)), |p| p.statements(body))
                }
                Statement::For { counter: i, start, end, step, body } => {
                    let [start, end, step] = [start, end, step].map(value);
                    self.block(
                        format!("for (var r{i} = {start}; r{i} < {end}; r{i} += {step})"),
                        |p| p.statements(body),
                    );
                }
                Statement::Barrier => self.line("workgroupBarrier();"),
            }
        }
    }
}
