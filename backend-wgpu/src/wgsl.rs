//! The WGSL printer.
//!
//! Every value is a `u32` or a `bool`. A word becomes an `f32` only as the operand of a float instruction,
//! and a fence is an XOR with a zero that the compiler cannot see, since it comes from the launch.
//!
//! `fma` has a zero of its own. Some compilers split `fma` and fuse it again later, which they would not do
//! once its product had been merged with an equal `mul`.

use std::collections::BTreeSet;

use isobit_gpu_kernels::ir::{
    ArrayId, ArrayUsage, Body, FloatOp, Opcode, Scalar, Shader, Statement,
};

/// The words before the parameters in the uniform buffer: the fence's zero, the number of workgroups, the workgroups in
/// a row of the grid, and the zero of `fma`'s fence.
pub(crate) const HEADER_WORDS: usize = 4;

const MAIN: &str =
    "fn main(@builtin(workgroup_id) cell: vec3<u32>, @builtin(local_invocation_index) thread: u32)";

/// WGSL has no wide multiplication, so this builds one from 16-bit halves.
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
    /// The size of every page but the last, a power of two.
    pub(crate) page_bytes: u64,
    /// The number of pages of each buffer.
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
    for (i, usage) in shader.shared.iter().enumerate() {
        let len = if is_vec4_array(usage) { usage.words / 4 } else { usage.words };
        p.line(format!("var<workgroup> s{i}: array<{}, {len}>;", element(usage)));
    }
    p.define_functions();

    p.line(format!("@compute @workgroup_size({})", shader.workgroup_size));
    p.block(MAIN, |p| {
        p.line("let zero = launch[0].x;");
        p.line("let fma_zero = launch[0].w;");
        p.line("let group = cell.y * launch[0].z + cell.x;");
        p.line("if group >= launch[0].y { return; }");
        for i in 0..shader.params as usize {
            p.line(format!("let p{i} = launch[{}][{}];", (HEADER_WORDS + i) / 4, i % 4));
        }
        p.statements(&shader.body.statements);
    });
    p.text
}

/// Whether an array is declared with `vec4<u32>` elements. A store to one component may write the whole vector and race
/// with another thread, so an array that has a store of one word is declared as words.
fn is_vec4_array(usage: &ArrayUsage) -> bool {
    usage.has_vectors && !usage.has_word_stores
}

fn element(usage: &ArrayUsage) -> &'static str {
    if is_vec4_array(usage) { "vec4<u32>" } else { "u32" }
}

fn value(value: &Scalar) -> String {
    match *value {
        Scalar::Word(word) if word < 4096 => format!("{word}u"),
        Scalar::Word(word) => format!("{word:#x}u"),
        Scalar::Bool(truth) => truth.to_string(),
        Scalar::Register(register) => format!("r{register}"),
        Scalar::Param(param) => format!("p{param}"),
        Scalar::ThreadId => "thread".into(),
        Scalar::WorkgroupId => "group".into(),
    }
}

fn expression(op: Opcode, args: &[Scalar]) -> String {
    let x: Vec<_> = args.iter().map(value).collect();
    let infix = |operator: &str| format!("{} {operator} {}", x[0], x[1]);
    let call = |function: &str| format!("{function}({})", x.join(", "));
    match op {
        Opcode::Copy => x[0].clone(),
        Opcode::Add => infix("+"),
        Opcode::Sub => infix("-"),
        Opcode::Mul => infix("*"),
        Opcode::MulHigh => call("mul_high"),
        Opcode::Div => infix("/"),
        Opcode::Min => call("min"),
        Opcode::Max => call("max"),
        Opcode::And | Opcode::LogicalAnd => infix("&"),
        Opcode::Or | Opcode::LogicalOr => infix("|"),
        Opcode::Xor => infix("^"),
        Opcode::ShiftLeft => infix("<<"),
        Opcode::ShiftRight => infix(">>"),
        Opcode::ShiftRightSigned => format!("u32(i32({}) >> {})", x[0], x[1]),
        Opcode::LeadingZeros => call("countLeadingZeros"),
        Opcode::Equal => infix("=="),
        Opcode::Less => infix("<"),
        Opcode::LessSigned => format!("i32({}) < i32({})", x[0], x[1]),
        Opcode::Not => format!("!{}", x[0]),
        Opcode::Select => format!("select({}, {}, {})", x[2], x[1], x[0]),
        Opcode::LoadParam => {
            format!("launch[({0} >> 2u) + {1}u][{0} & 3u]", x[0], HEADER_WORDS / 4)
        }
        Opcode::Float { op, fenced } => float(op, fenced, args),
        Opcode::Call(routine) => call(routine.name()),
        Opcode::DotBytes => format!("bitcast<u32>(dot4I8Packed({}, {})) + {}", x[0], x[1], x[2]),
        Opcode::Convert(_) | Opcode::FloatCompare(_) | Opcode::Permute | Opcode::ShuffleXor => {
            unreachable!("no wgpu target has {op:?}")
        }
    }
}

fn float(op: FloatOp, fenced: bool, args: &[Scalar]) -> String {
    let fence = if op == FloatOp::Fma { " ^ fma_zero" } else { " ^ zero" };
    // A constant is always fenced, since WGSL refuses one that is not finite.
    let operand = |x: &Scalar| {
        let fence = if fenced || matches!(x, Scalar::Word(_)) { fence } else { "" };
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
        for (i, (usage, &pages)) in self.shader.buffers.iter().zip(&self.paging.pages).enumerate() {
            let access = if usage.written { "read_write" } else { "read" };
            let element = element(usage);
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
            let per_page = self.paging.page_bytes / if is_vec4_array(usage) { 16 } else { 4 };
            let by_page = |p: &mut Self, action: &dyn Fn(String) -> String| {
                for page in 0..pages {
                    let action = action(format!("b{i}_{page}[i % {per_page}u]"));
                    p.line(format!("if i / {per_page}u == {page}u {{ {action}; }}"));
                }
            };
            self.block(format!("fn load_b{i}(i: u32) -> {element}"), |p| {
                p.line(format!("var x: {element};"));
                by_page(p, &|slot| format!("x = {slot}"));
                p.line("return x;");
            });
            if usage.written {
                self.block(format!("fn store_b{i}(i: u32, x: {element})"), |p| {
                    by_page(p, &|slot| format!("{slot} = x"))
                });
            }
        }
    }

    fn define_functions(&mut self) {
        let mut routines = BTreeSet::new();
        let mut uses_mul_high = false;
        let mut scan = |code: &Body, routines: &mut BTreeSet<_>| {
            code.walk(&mut |statement| match statement {
                Statement::Let { op: Opcode::Call(routine), .. } => drop(routines.insert(*routine)),
                Statement::Let { op: Opcode::MulHigh, .. } => uses_mul_high = true,
                _ => {}
            });
        };
        scan(&self.shader.body, &mut routines);
        for routine in routines {
            let function = routine.definition();
            scan(&function.body, &mut BTreeSet::new());
            let arguments: Vec<_> = (0..function.arguments).map(|i| format!("p{i}: u32")).collect();
            self.block(format!("fn {}({}) -> u32", routine.name(), arguments.join(", ")), |p| {
                p.statements(&function.body.statements);
                p.line(format!("return {};", value(&function.result)));
            });
        }
        if uses_mul_high {
            self.text += MUL_HIGH;
        }
    }

    /// An array's usage, its name, and whether it is bound as several pages.
    fn describe(&self, array: ArrayId) -> (&ArrayUsage, String, bool) {
        match array {
            ArrayId::Buffer(i) => {
                (&self.shader.buffers[i], format!("b{i}"), self.paging.pages[i] > 1)
            }
            ArrayId::Shared(i) => (&self.shader.shared[i], format!("s{i}"), false),
        }
    }

    fn load(&mut self, to: &[u32], from: ArrayId, index: &str) {
        let (usage, name, paged) = self.describe(from);
        let at = |index: &str| {
            if paged { format!("load_{name}({index})") } else { format!("{name}[{index}]") }
        };
        let words: Vec<_> = match (is_vec4_array(usage), to.len()) {
            (false, 1) => vec![at(index)],
            (false, _) => (0..4).map(|word| at(&format!("{index} * 4u + {word}u"))).collect(),
            (true, 1) => vec![format!("{}[{index} & 3u]", at(&format!("{index} >> 2u")))],
            (true, _) => {
                self.line(format!("let q{} = {};", to[0], at(index)));
                (0..4).map(|word| format!("q{}[{word}]", to[0])).collect()
            }
        };
        for (to, word) in to.iter().zip(words) {
            self.line(format!("let r{to} = {word};"));
        }
    }

    fn store(&mut self, to: ArrayId, index: &str, values: &[Scalar]) {
        let (usage, name, paged) = self.describe(to);
        let values: Vec<_> = values.iter().map(value).collect();
        let stores = match (is_vec4_array(usage), values.len()) {
            (true, _) => vec![(index.to_string(), format!("vec4({})", values.join(", ")))],
            (false, 1) => vec![(index.to_string(), values[0].clone())],
            (false, _) => {
                (0..4).map(|word| format!("{index} * 4u + {word}u")).zip(values).collect()
            }
        };
        for (index, x) in stores {
            self.line(if paged {
                format!("store_{name}({index}, {x});")
            } else {
                format!("{name}[{index}] = {x};")
            });
        }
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
                Statement::Load { to, from, index, offset: 0 } => {
                    self.load(to, *from, &value(index))
                }
                Statement::Load { to, from, index, offset } => {
                    self.load(to, *from, &format!("({} + {offset}u)", value(index)))
                }
                Statement::Store { to, index, values } => self.store(*to, &value(index), values),
                Statement::MatrixProduct { .. } => unreachable!("no wgpu target has tensor cores"),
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
