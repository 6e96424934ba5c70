//! The PTX printer.
//!
//! Every float instruction names its rounding, which also forbids the assembler to contract it. Addresses
//! in device memory are 64 bits wide.

use isobit_gpu_kernels::ir::{FloatOp, Kind, Op, Place, Shader, Statement, Value};

/// A shader's entry takes a pointer for each buffer, and then its parameters as one array.
pub(crate) fn print(shader: &Shader) -> String {
    let mut p = Printer { shader, text: String::new(), labels: 0 };
    p.text += ".version 6.3\n.target sm_75\n.address_size 64\n\n";
    p.text += &format!(".visible .entry {}(\n", entry(shader));
    (0..shader.buffers.len()).for_each(|i| p.text += &format!("  .param .u64 buffer{i},\n"));
    p.text += &format!("  .param .align 4 .b8 params[{}]\n)\n", 4 * shader.param_words().max(1));
    // Without a number of blocks to aim for, the assembler spills registers to fit as many as it can.
    p.text += &format!(".reqntid {}\n.minnctapersm 1\n{{\n", shader.threads);

    let registers = shader.code.registers.len().max(1);
    p.line(format!(
        ".reg .b32 %r<{registers}>, %param<{}>, %shared<{}>",
        shader.params + 1,
        shader.shared.len() + 1
    ));
    p.line(".reg .b32 %thread, %group, %offset".into());
    p.line(".reg .b16 %low, %high".into());
    p.line(format!(".reg .b64 %buffer<{}>, %address", shader.buffers.len()));
    p.line(format!(".reg .pred %p<{registers}>, %more"));
    for (i, memory) in shader.shared.iter().enumerate() {
        p.line(format!(".shared .align 16 .b8 shared{i}[{}]", 4 * memory.words));
    }
    p.line("mov.u32 %thread, %tid.x".into());
    p.line("mov.u32 %group, %ctaid.x".into());
    for i in 0..shader.buffers.len() {
        p.line(format!("ld.param.u64 %address, [buffer{i}]"));
        p.line(format!("cvta.to.global.u64 %buffer{i}, %address"));
    }
    (0..shader.params).for_each(|i| p.line(format!("ld.param.u32 %param{i}, [params+{}]", 4 * i)));
    (0..shader.shared.len()).for_each(|i| p.line(format!("mov.u32 %shared{i}, shared{i}")));
    p.statements(&shader.code.body);
    p.text + "  ret;\n}\n"
}

/// The prefix keeps names such as `add` apart from PTX's own words.
pub(crate) fn entry(shader: &Shader) -> String {
    format!("isobit_{}", shader.name)
}

/// The instruction for an operation whose operands are the IR's.
fn mnemonic(op: Op) -> &'static str {
    match op {
        Op::Copy => "mov.b32",
        Op::Add => "add.u32",
        Op::Sub => "sub.u32",
        Op::Mul => "mul.lo.u32",
        Op::MulHigh => "mul.hi.u32",
        Op::Div => "div.u32",
        Op::Min => "min.u32",
        Op::Max => "max.u32",
        Op::And => "and.b32",
        Op::Or => "or.b32",
        Op::Xor => "xor.b32",
        Op::ShiftLeft => "shl.b32",
        Op::ShiftRight => "shr.u32",
        Op::ShiftRightSigned => "shr.s32",
        Op::LeadingZeros => "clz.b32",
        Op::Equal => "setp.eq.u32",
        Op::Less => "setp.lt.u32",
        Op::LessSigned => "setp.lt.s32",
        Op::Both => "and.pred",
        Op::Either => "or.pred",
        Op::Not => "not.pred",
        Op::Float { op: FloatOp::Add, .. } => "add.rn.f32",
        Op::Float { op: FloatOp::Mul, .. } => "mul.rn.f32",
        Op::Float { op: FloatOp::Fma, .. } => "fma.rn.f32",
        Op::Float { op: FloatOp::Div, .. } => "div.rn.f32",
        Op::Float { op: FloatOp::Sqrt, .. } => "sqrt.rn.f32",
        Op::Select | Op::Table | Op::WidenHalf | Op::Shuffle | Op::Call(_) => {
            unreachable!("{op:?} is not one instruction")
        }
    }
}

struct Printer<'a> {
    shader: &'a Shader,
    text: String,
    labels: usize,
}

impl Printer<'_> {
    fn line(&mut self, instruction: String) {
        self.text.extend(["  ", &instruction, ";\n"]);
    }

    fn new_label(&mut self) -> String {
        self.labels += 1;
        format!("$L{}", self.labels)
    }

    fn mark(&mut self, label: &str) {
        self.text.extend([label, ":\n"]);
    }

    fn register(&self, register: u32) -> String {
        let is_word = self.shader.code.registers[register as usize] == Kind::Word;
        format!("%{}{register}", if is_word { 'r' } else { 'p' })
    }

    fn value(&self, value: Value) -> String {
        match value {
            Value::Word(word) if word < 4096 => word.to_string(),
            Value::Word(word) => format!("{word:#x}"),
            Value::Bool(_) => unreachable!("constant conditions are folded"),
            Value::Register(register) => self.register(register),
            Value::Param(param) => format!("%param{param}"),
            Value::Thread => "%thread".into(),
            Value::Group => "%group".into(),
        }
    }

    fn compute(&mut self, to: &str, op: Op, args: &[Value]) {
        let operand = |&arg: &Value| match (op, arg) {
            (Op::Float { .. }, Value::Word(bits)) => format!("0f{bits:08X}"),
            _ => self.value(arg),
        };
        let x: Vec<_> = args.iter().map(operand).collect();
        match op {
            Op::Select => self.line(format!("selp.b32 {to}, {}, {}, {}", x[1], x[2], x[0])),
            Op::Shuffle => {
                self.line(format!("shfl.sync.bfly.b32 {to}, {}, {}, 31, 0xffffffff", x[0], x[1]))
            }
            Op::Table => {
                self.line("mov.u64 %address, params".into());
                self.line(format!("mad.wide.u32 %address, {}, 4, %address", x[0]));
                self.line(format!("ld.param.u32 {to}, [%address]"));
            }
            Op::WidenHalf => {
                self.line(format!("mov.b32 {{%low, %high}}, {}", x[0]));
                self.line(format!("cvt.f32.f16 {to}, %low"));
            }
            _ => self.line(format!("{} {to}, {}", mnemonic(op), x.join(", "))),
        }
    }

    /// Computes an address. Gives its state space and its operand.
    fn locate(&mut self, place: Place, index: Value, words: usize) -> (&'static str, &'static str) {
        let (index, size) = (self.value(index), 4 * words);
        match place {
            Place::Buffer(i) => {
                self.line(format!("mad.wide.u32 %address, {index}, {size}, %buffer{i}"));
                ("global", "[%address]")
            }
            Place::Shared(i) => {
                self.line(format!("mad.lo.u32 %offset, {index}, {size}, %shared{i}"));
                ("shared", "[%offset]")
            }
        }
    }

    fn statements(&mut self, body: &[Statement]) {
        for statement in body {
            match *statement {
                Statement::Let { to, op, ref args } => self.compute(&self.register(to), op, args),
                Statement::Declare { to, value } | Statement::Assign { to, value } => {
                    self.compute(&self.register(to), Op::Copy, &[value])
                }
                Statement::Load { ref to, from, index } => {
                    let (space, address) = self.locate(from, index, to.len());
                    let is_constant =
                        matches!(from, Place::Buffer(i) if !self.shader.buffers[i].written);
                    let cache = if is_constant { ".nc" } else { "" };
                    let list =
                        to.iter().map(|&to| self.register(to)).collect::<Vec<_>>().join(", ");
                    let (width, list) =
                        if to.len() == 4 { (".v4", format!("{{{list}}}")) } else { ("", list) };
                    self.line(format!("ld.{space}{cache}{width}.b32 {list}, {address}"));
                }
                Statement::Store { to, index, value } => {
                    let (space, address) = self.locate(to, index, 1);
                    self.line(format!("st.{space}.b32 {address}, {}", self.value(value)));
                }
                Statement::If { condition, ref body } => {
                    let after = self.new_label();
                    self.line(format!("@!{} bra {after}", self.value(condition)));
                    self.statements(body);
                    self.mark(&after);
                }
                Statement::For { counter, start, end, step, ref body } => {
                    let (counter, again, after) =
                        (self.register(counter), self.new_label(), self.new_label());
                    let test = format!("setp.lt.u32 %more, {counter}, {}", self.value(end));
                    self.compute(&counter, Op::Copy, &[start]);
                    self.line(test.clone());
                    self.line(format!("@!%more bra {after}"));
                    self.mark(&again);
                    self.statements(body);
                    self.line(format!("add.u32 {counter}, {counter}, {}", self.value(step)));
                    self.line(test);
                    self.line(format!("@%more bra {again}"));
                    self.mark(&after);
                }
                Statement::Barrier => self.line("bar.sync 0".into()),
            }
        }
    }
}
