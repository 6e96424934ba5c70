//! The header in Rust. Its comments say what each field means, and a test compiles it against these layouts.

use std::ffi::{CStr, c_char, c_void};

use isobit_core::{DType, Error, FloatFormat, Result, Usage};

pub(crate) type Text = *const c_char;
pub(crate) type Opaque = *mut c_void;
pub(crate) type List<T> = *const *const T;
pub(crate) type Status = i32;
pub(crate) type AddOptions = unsafe extern "C" fn(Opaque, *const Text);

/// A struct that begins with its size, and for which zero bytes are valid.
pub(crate) trait Table: Sized {
    const NAME: &str;

    /// With its size set, and all else 0.
    fn empty() -> Self;
}

macro_rules! tables {
    ($($name:ident { $($field:ident: $ty:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            pub(crate) struct $name {
                pub(crate) size: usize,
                $(pub(crate) $field: $ty),*
            }

            impl Table for $name {
                const NAME: &str = concat!("Isobit", stringify!($name));

                fn empty() -> Self {
                    // SAFETY: fields are numbers, raw pointers and optional functions.
                    Self { size: size_of::<Self>(), ..unsafe { std::mem::zeroed() } }
                }
            }

            // SAFETY: the header lets any thread use what a table points to, and several at once.
            unsafe impl Send for $name {}
            // SAFETY: as above.
            unsafe impl Sync for $name {}
        )*

        /// C expressions with their values in Rust.
        #[cfg(test)]
        fn layouts() -> Vec<(String, usize)> {
            let mut all = Vec::new();
            $(
                let name = <$name>::NAME;
                all.push((format!("sizeof({name})"), size_of::<$name>()));
                $(
                    let field = stringify!($field);
                    all.push((format!("offsetof({name}, {field})"), std::mem::offset_of!($name, $field)));
                    all.push((format!("sizeof((({name} *)0)->{field})"), size_of::<$ty>()));
                )*
            )*
            all
        }
    };
}

/// A C function that may be absent.
macro_rules! function {
    ($($argument:ty),*) => { Option<unsafe extern "C" fn($($argument),*)> };
}

/// One that ends with `char *error` and gives a status.
macro_rules! fallible {
    ($($argument:ty),*) => { Option<unsafe extern "C" fn($($argument,)* *mut c_char) -> Status> };
}

tables! {
    Type { dtype: u32, is_constant: u32, shape: *const usize, rank: usize, elements: usize, bytes: usize }
    Attr { name: Text, kind: u32, number: f32, integer: i64, integers: *const i64, integer_count: usize, text: Text }
    Call {
        op: Text,
        inputs: List<Type>, input_count: usize,
        outputs: List<Type>, output_count: usize,
        attrs: List<Attr>, attr_count: usize,
        in_place: usize,
    }
    Site { call: *const Call, device: Opaque, threads: usize }
    Layout { input: usize, key: Text, bytes: usize, pack: fallible!(Opaque, *const Call, usize, *const c_void, Opaque) }
    Task { index: usize, call: *const Call, inputs: *const *const c_void, outputs: *const Opaque, scratch: Opaque }
    Code { text: Text, entry: Text, groups: [u32; 3], threads: [u32; 3], params: *const u32, param_count: usize }
    Lowering {
        state: Opaque,
        release: function!(Opaque),
        scratch_bytes: usize,
        layouts: List<Layout>, layout_count: usize,
        tasks: usize,
        run: fallible!(Opaque, *const Task),
        code: *const Code,
    }
    Precision { input: u32, accumulator: u32, output: u32, flushes: u32 }
    Kernel {
        name: Text, backend: Text, op: Text,
        priority: i32,
        bounded: *const Precision,
        data: Opaque,
        lower: fallible!(Opaque, *const Site, *mut Lowering),
    }
    Binding { buffer: Opaque, offset: usize, bytes: usize }
    Launch { call: *const Call, lowering: Opaque, inputs: List<Binding>, outputs: List<Binding>, scratch: *const Binding }
    Run { nanoseconds: *mut u64, context: Opaque, done: function!(Opaque, Status, Text) }
    Meter { name: Text, range: u64, is_modelled: u32, read: fallible!(Opaque, *mut u64) }
    Device {
        state: Opaque,
        description: Text,
        cpu_threads: usize,
        meter: *const Meter,
        close: function!(Opaque),
        allocate: fallible!(Opaque, usize, u32, *mut Opaque),
        deallocate: function!(Opaque, Opaque),
        write: fallible!(Opaque, Opaque, usize, *const c_void, usize),
        read: fallible!(Opaque, Opaque, usize, Opaque, usize),
        link: fallible!(Opaque, List<Launch>, usize, *mut Opaque),
        unlink: function!(Opaque, Opaque),
        submit: fallible!(Opaque, Opaque, *const Run),
    }
    Backend {
        name: Text,
        data: Opaque,
        open: fallible!(Opaque, *const Text, *mut Device),
        devices: function!(Opaque, AddOptions, Opaque),
        variations: function!(Opaque, *const Text, AddOptions, Opaque),
    }
    Plugin {
        abi_version: u32,
        kernels: List<Kernel>, kernel_count: usize,
        backends: List<Backend>, backend_count: usize,
        error: Text,
    }
}

// In C each of these is its place in the list, plus one. So they only grow at the end.
pub(crate) const DTYPES: [DType; 17] = {
    use DType::*;
    [F32, F16, BF16, I32, Bool, Q8_0, Q4_0, Q4_1, Q5_0, Q4K, Q5K, Q6K, Q5_1, Q2K, Q3K, IQ4NL, IQ4XS]
};
pub(crate) const FORMATS: [FloatFormat; 4] =
    [FloatFormat::F32, FloatFormat::TF32, FloatFormat::F16, FloatFormat::BF16];
pub(crate) const USAGES: [Usage; 5] =
    [Usage::Input, Usage::Output, Usage::Constant, Usage::State, Usage::Intermediate];

pub(crate) const ATTR_BOOL: u32 = 1;
pub(crate) const ATTR_INT: u32 = 2;
pub(crate) const ATTR_FLOAT: u32 = 3;
pub(crate) const ATTR_INTS: u32 = 4;
pub(crate) const ATTR_TEXT: u32 = 5;

/// A value's number in C, or 0 if it has none.
pub(crate) fn number<T: PartialEq>(list: &[T], value: T) -> u32 {
    list.iter().position(|known| *known == value).map_or(0, |place| place as u32 + 1)
}

pub(crate) fn numbered<T: Copy>(list: &[T], what: &str, number: u32) -> Result<T> {
    let found = list.get((number as usize).wrapping_sub(1)).copied();
    found.ok_or_else(|| Error::unsupported(format!("there is no {what} number {number}")))
}

/// A table from the other side, if it is long enough. Every table still has its size of version 1; one that grows must be
/// copied over zeros instead.
///
/// # Safety
/// `table` is null, or points to as many bytes as its first word says, which last for `'a`.
pub(crate) unsafe fn table<'a, T: Table>(table: *const T) -> Result<&'a T> {
    let (name, needed, version) = (T::NAME, size_of::<T>(), crate::ABI_VERSION);
    isobit_core::ensure!(!table.is_null() && table.is_aligned(), "an {name} is NULL or misaligned");
    // SAFETY: the caller's duty.
    let size = unsafe { table.cast::<usize>().read() };
    isobit_core::ensure!(
        size >= needed,
        "an {name} has size {size}, and in ABI version {version} it has {needed}"
    );
    // SAFETY: the caller's duty, and the size was checked.
    Ok(unsafe { &*table })
}

/// # Safety
/// `start` is null, or points to `count` items that last for `'a`.
pub(crate) unsafe fn slice<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    let fits = count.checked_mul(size_of::<T>()).is_some_and(|bytes| bytes <= isize::MAX as usize);
    isobit_core::ensure!(
        !start.is_null() && start.is_aligned() && fits,
        "a list of {count} is NULL or misaligned"
    );
    // SAFETY: the caller's duty.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}

/// # Safety
/// As for [`slice`], and for [`table`] on each item.
pub(crate) unsafe fn list<'a, T: Table>(start: List<T>, count: usize) -> Result<Vec<&'a T>> {
    // SAFETY: the caller's duty.
    unsafe { slice(start, count)?.iter().map(|&item| table(item)).collect() }
}

/// # Safety
/// `text` is null, or a C string.
pub(crate) unsafe fn text(text: Text, what: &str) -> Result<String> {
    isobit_core::ensure!(!text.is_null(), "{what} is NULL");
    // SAFETY: the caller's duty.
    Ok(unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// Owns what tables point to. Nothing in it moves until it is dropped.
#[derive(Default)]
pub(crate) struct Arena(Vec<Box<dyn std::any::Any>>);

// SAFETY: it holds only plain data and tables, and is not read except through their pointers.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Arena {
    pub(crate) fn slice<T: 'static>(&mut self, items: impl IntoIterator<Item = T>) -> *const T {
        let items: Vec<T> = items.into_iter().collect();
        let start = items.as_ptr();
        self.0.push(Box::new(items));
        start
    }

    pub(crate) fn one<T: Table + 'static>(&mut self, table: T) -> *const T {
        self.slice([table])
    }

    pub(crate) fn list<T: Table + 'static>(&mut self, tables: Vec<T>) -> List<T> {
        let (count, first) = (tables.len(), self.slice(tables));
        self.slice((0..count).map(|i| first.wrapping_add(i)))
    }

    pub(crate) fn text(&mut self, text: &str) -> Text {
        self.slice(text.bytes().filter(|&byte| byte != 0).chain([0])).cast()
    }
}

#[cfg(all(test, unix))]
#[test]
fn the_header_has_the_layouts_and_numbers_of_the_rust_structs() {
    use crate::status::{ERROR_SIZE, KINDS};
    let mut facts = layouts();
    let structs = facts.iter().filter(|(fact, _)| fact.starts_with("sizeof(Isobit")).count();
    assert_eq!(crate::HEADER.matches("typedef struct").count(), structs);
    assert_eq!(DTYPES.len(), DType::PLAIN.len() + DType::BLOCKS.len());
    let mut add = |name: String, value: u32| {
        facts.push((format!("ISOBIT_{}", name.to_uppercase()), value as usize))
    };
    DTYPES.iter().for_each(|&dtype| add(dtype.name().into(), number(&DTYPES, dtype)));
    FORMATS.iter().for_each(|&format| add(format!("format_{format:?}"), number(&FORMATS, format)));
    USAGES.iter().for_each(|&usage| add(format!("usage_{usage:?}"), number(&USAGES, usage)));
    KINDS.iter().for_each(|&kind| {
        add(format!("{kind:?}").replace("Device", "failed"), number(&KINDS, kind))
    });
    for (name, value) in [
        ("attr_bool", ATTR_BOOL),
        ("attr_int", ATTR_INT),
        ("attr_float", ATTR_FLOAT),
        ("attr_ints", ATTR_INTS),
        ("attr_text", ATTR_TEXT),
        ("abi_version", crate::ABI_VERSION),
        ("error_size", ERROR_SIZE as u32),
    ] {
        add(name.into(), value);
    }

    let check = |(i, (fact, value))| format!("typedef char fact{i}[{fact} == {value} ? 1 : -1];\n");
    let source = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(
        &source,
        crate::HEADER.to_string() + &facts.into_iter().enumerate().map(check).collect::<String>(),
    )
    .unwrap();
    let flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"];
    let output = std::process::Command::new("cc").args(flags).arg(source.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
