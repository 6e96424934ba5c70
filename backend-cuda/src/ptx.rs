//! The PTX printer.
//!
//! Every float instruction names its rounding, which also forbids the assembler to contract it. Addresses
//! in device memory are 64 bits wide.

use isobit_gpu_kernels::ir::{
    ArrayId, Comparison, Conversion, FloatOp, Opcode, RegisterType, Scalar, Shader, Statement,
};

/// A shader's entry takes a pointer for each buffer, and then its parameters as one array.
pub(crate) fn print(shader: &Shader) -> String {
    let mut p = Printer { shader, text: String::new(), labels: 0 };
    p.text += version_and_target(shader);
    p.text += ".address_size 64\n\n";
    p.text += &format!(".visible .entry {}(\n", entry(shader));
    (0..shader.buffers.len()).for_each(|i| p.text += &format!("  .param .u64 buffer{i},\n"));
    p.text += &format!("  .param .align 4 .b8 params[{}]\n)\n", 4 * shader.param_words().max(1));
    // Without a number of blocks to aim for, the assembler spills registers to fit as many as it can.
    p.text += &format!(".reqntid {}\n.minnctapersm 1\n{{\n", shader.workgroup_size);

    let registers = shader.body.registers.len().max(1);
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
    p.statements(&shader.body.statements);
    p.text + "  ret;\n}\n"
}

/// The oldest that have the shader's instructions. The driver compiles for the GPU that it has.
fn version_and_target(shader: &Shader) -> &'static str {
    let mut has_mma = false;
    shader
        .body
        .walk(&mut |statement| has_mma |= matches!(statement, Statement::MatrixProduct { .. }));
    if has_mma { ".version 7.0\n.target sm_80\n" } else { ".version 6.3\n.target sm_75\n" }
}

/// The prefix keeps names such as `add` apart from PTX's own words.
pub(crate) fn entry(shader: &Shader) -> String {
    format!("isobit_{}", shader.name)
}

/// The instruction for an operation whose operands are the IR's.
fn mnemonic(op: Opcode) -> &'static str {
    match op {
        Opcode::Copy => "mov.b32",
        Opcode::Add => "add.u32",
        Opcode::Sub => "sub.u32",
        Opcode::Mul => "mul.lo.u32",
        Opcode::MulHigh => "mul.hi.u32",
        Opcode::Div => "div.u32",
        Opcode::Min => "min.u32",
        Opcode::Max => "max.u32",
        Opcode::And => "and.b32",
        Opcode::Or => "or.b32",
        Opcode::Xor => "xor.b32",
        Opcode::ShiftLeft => "shl.b32",
        Opcode::ShiftRight => "shr.u32",
        Opcode::ShiftRightSigned => "shr.s32",
        Opcode::LeadingZeros => "clz.b32",
        Opcode::Equal => "setp.eq.u32",
        Opcode::Less => "setp.lt.u32",
        Opcode::LessSigned => "setp.lt.s32",
        Opcode::LogicalAnd => "and.pred",
        Opcode::LogicalOr => "or.pred",
        Opcode::Not => "not.pred",
        Opcode::Float { op: FloatOp::Add, .. } => "add.rn.f32",
        Opcode::Float { op: FloatOp::Mul, .. } => "mul.rn.f32",
        Opcode::Float { op: FloatOp::Fma, .. } => "fma.rn.f32",
        Opcode::Float { op: FloatOp::Div, .. } => "div.rn.f32",
        Opcode::Float { op: FloatOp::Sqrt, .. } => "sqrt.rn.f32",
        Opcode::FloatCompare(Comparison::Equal) => "setp.eq.f32",
        Opcode::FloatCompare(Comparison::Less) => "setp.lt.f32",
        Opcode::FloatCompare(Comparison::LessEqual) => "setp.le.f32",
        Opcode::Convert(Conversion::I32ToF32) => "cvt.rn.f32.s32",
        Opcode::Convert(Conversion::F32ToI32) => "cvt.rzi.s32.f32",
        Opcode::DotBytes => "dp4a.s32.s32",
        Opcode::Permute => "prmt.b32",
        Opcode::Select
        | Opcode::LoadParam
        | Opcode::Convert(Conversion::F16ToF32 | Conversion::F32ToF16)
        | Opcode::ShuffleXor
        | Opcode::Call(_) => {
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
        let is_word = self.shader.body.registers[register as usize] == RegisterType::Word;
        format!("%{}{register}", if is_word { 'r' } else { 'p' })
    }

    fn value(&self, value: Scalar) -> String {
        match value {
            Scalar::Word(word) if word < 4096 => word.to_string(),
            Scalar::Word(word) => format!("{word:#x}"),
            Scalar::Bool(_) => unreachable!("constant conditions are folded"),
            Scalar::Register(register) => self.register(register),
            Scalar::Param(param) => format!("%param{param}"),
            Scalar::ThreadId => "%thread".into(),
            Scalar::WorkgroupId => "%group".into(),
        }
    }

    /// A list in braces, which PTX calls a vector.
    fn vector(&self, values: impl IntoIterator<Item = Scalar>) -> String {
        let values: Vec<_> = values.into_iter().map(|value| self.value(value)).collect();
        format!("{{{}}}", values.join(", "))
    }

    /// The suffix of a load or a store of one word or of four, and its data operand.
    fn data(&self, values: &[Scalar]) -> (&'static str, String) {
        match *values {
            [word] => (".b32", self.value(word)),
            _ => (".v4.b32", self.vector(values.iter().copied())),
        }
    }

    fn compute(&mut self, to: &str, op: Opcode, args: &[Scalar]) {
        let operand = |&arg: &Scalar| match (op, arg) {
            (Opcode::Float { .. } | Opcode::FloatCompare(_), Scalar::Word(bits)) => {
                format!("0f{bits:08X}")
            }
            _ => self.value(arg),
        };
        let x: Vec<_> = args.iter().map(operand).collect();
        match op {
            Opcode::Select => self.line(format!("selp.b32 {to}, {}, {}, {}", x[1], x[2], x[0])),
            Opcode::ShuffleXor => {
                self.line(format!("shfl.sync.bfly.b32 {to}, {}, {}, 31, 0xffffffff", x[0], x[1]))
            }
            Opcode::LoadParam => {
                self.line("mov.u64 %address, params".into());
                self.line(format!("mad.wide.u32 %address, {}, 4, %address", x[0]));
                self.line(format!("ld.param.u32 {to}, [%address]"));
            }
            Opcode::Convert(Conversion::F32ToF16) => {
                self.line(format!("cvt.rn.f16.f32 %low, {}", x[0]));
                self.line(format!("cvt.u32.u16 {to}, %low"));
            }
            Opcode::Convert(Conversion::F16ToF32) => {
                self.line(format!("mov.b32 {{%low, %high}}, {}", x[0]));
                self.line(format!("cvt.f32.f16 {to}, %low"));
            }
            _ => self.line(format!("{} {to}, {}", mnemonic(op), x.join(", "))),
        }
    }

    /// Emits the computation of an address, and gives its state space and the register that holds it.
    fn locate(
        &mut self,
        array: ArrayId,
        index: Scalar,
        words: usize,
    ) -> (&'static str, &'static str) {
        let index = self.value(index);
        let size = 4 * words;
        match array {
            ArrayId::Buffer(i) => {
                self.line(format!("mad.wide.u32 %address, {index}, {size}, %buffer{i}"));
                ("global", "%address")
            }
            ArrayId::Shared(i) => {
                self.line(format!("mad.lo.u32 %offset, {index}, {size}, %shared{i}"));
                ("shared", "%offset")
            }
        }
    }

    fn statements(&mut self, body: &[Statement]) {
        for statement in body {
            match *statement {
                Statement::Let { to, op, ref args } => self.compute(&self.register(to), op, args),
                Statement::Declare { to, value } | Statement::Assign { to, value } => {
                    self.compute(&self.register(to), Opcode::Copy, &[value])
                }
                Statement::Load { ref to, from, index, offset } => {
                    let (space, address) = self.locate(from, index, to.len());
                    let is_read_only =
                        matches!(from, ArrayId::Buffer(i) if !self.shader.buffers[i].written);
                    let cache = if is_read_only { ".nc" } else { "" };
                    let registers: Vec<_> = to.iter().copied().map(Scalar::Register).collect();
                    let (ty, data) = self.data(&registers);
                    let offset = match 4 * to.len() as u32 * offset {
                        0 => String::new(),
                        bytes => format!("+{bytes}"),
                    };
                    self.line(format!("ld.{space}{cache}{ty} {data}, [{address}{offset}]"));
                }
                Statement::Store { to, index, ref values } => {
                    let (space, address) = self.locate(to, index, values.len());
                    let (ty, data) = self.data(values);
                    self.line(format!("st.{space}{ty} [{address}], {data}"));
                }
                Statement::MatrixProduct { to, ref a, ref b, addend } => {
                    let k = 16 * b.len();
                    let operands = [&to.map(Scalar::Register)[..], a, b, &[addend; 4]];
                    let operands = operands.map(|own| self.vector(own.iter().copied())).join(", ");
                    self.line(format!(
                        "mma.sync.aligned.m16n8k{k}.row.col.s32.s8.s8.s32 {operands}"
                    ));
                }
                Statement::If { condition, ref body } => {
                    let after = self.new_label();
                    self.line(format!("@!{} bra {after}", self.value(condition)));
                    self.statements(body);
                    self.mark(&after);
                }
                Statement::For { counter, start, end, step, ref body } => {
                    let counter = self.register(counter);
                    let again = self.new_label();
                    let after = self.new_label();
                    let test = format!("setp.lt.u32 %more, {counter}, {}", self.value(end));
                    self.compute(&counter, Opcode::Copy, &[start]);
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
