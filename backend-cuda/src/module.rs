//! Kernels that the driver has compiled, kept for as long as the device is open.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{CStr, CString, c_void};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUjit_option};
use isobit_core::{Error, Result};
use isobit_gpu_kernels::ir::Shader;
use isobit_gpu_kernels::{Code, ShaderTest};
use parking_lot::Mutex;

use crate::context::{Context, Owned};
use crate::library::get;
use crate::ptx;
use crate::signature::Signature;

/// The kernel that copies between staging buffers and the device, and the threads in its blocks.
pub(crate) const TRANSFER: &str = include_str!("transfer.ptx");
pub(crate) const TRANSFER_THREADS: u32 = 64;
/// The kernel that ends every submission.
pub(crate) const FINISH: &str = include_str!("finish.ptx");

pub(crate) struct Function {
    _module: Owned<sys::CUmodule>,
    pub(crate) handle: sys::CUfunction,
    /// Only the functions of recorded shaders use this.
    pub(crate) test: ShaderTest,
}

// SAFETY: as for `Context`.
unsafe impl Send for Function {}
// SAFETY: as for `Context`.
unsafe impl Sync for Function {}

impl Function {
    fn compile(context: &Arc<Context>, text: &str, entry: &str) -> Result<Arc<Self>> {
        let [text, name] = [text, entry].map(|text| CString::new(text).unwrap_or_default());
        let (doing, mut log) =
            (format!("the driver cannot compile `{entry}`"), vec![0u8; 16 << 10]);
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values =
            [log.as_mut_ptr().cast::<c_void>(), std::ptr::without_provenance_mut(log.len() - 1)];
        // SAFETY: the text is a C string, the log has the size that is stated, and each call writes a handle.
        unsafe {
            let load = |module| {
                sys::cuModuleLoadDataEx(
                    module,
                    text.as_ptr().cast(),
                    2,
                    options.as_mut_ptr(),
                    values.as_mut_ptr(),
                )
            };
            let module = context.own(&doing, load, sys::cuModuleUnload).map_err(|error| {
                let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
                Error::new(error.kind(), format!("{error}; its log says: {}", log.trim()))
            })?;
            let handle = context.enter(|| {
                get(&doing, |function| {
                    sys::cuModuleGetFunction(function, module.handle, name.as_ptr())
                })
            })?;
            Ok(Arc::new(Self { _module: module, handle, test: ShaderTest::default() }))
        }
    }
}

/// PTX that a user's kernel supplies.
struct UserCode {
    function: Arc<Function>,
    signature: Signature,
}

pub(crate) struct Modules {
    context: Arc<Context>,
    pub(crate) transfer: Arc<Function>,
    pub(crate) finish: Arc<Function>,
    compiled: Mutex<HashMap<Shader, Arc<Function>>>,
    /// The key is the text and the entry.
    user_code: Mutex<HashMap<[String; 2], UserCode>>,
}

impl Modules {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        let transfer = Function::compile(context, TRANSFER, "isobit_transfer")?;
        Ok(Self {
            context: context.clone(),
            transfer,
            finish: Function::compile(context, FINISH, "isobit_finish")?,
            compiled: Mutex::default(),
            user_code: Mutex::default(),
        })
    }

    /// The function of a user's code. It is an error unless it takes `operands` pointers and the code's parameters.
    pub(crate) fn of_code(&self, code: &Code, operands: usize) -> Result<Arc<Function>> {
        let mut known = self.user_code.lock();
        let compiled = match known.entry([code.text.clone(), code.entry.clone()]) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(UserCode {
                function: Function::compile(&self.context, &code.text, &code.entry)?,
                signature: Signature::of(&code.text, &code.entry)?,
            }),
        };
        compiled.signature.check(&code.entry, operands, code.params.len())?;
        Ok(compiled.function.clone())
    }

    pub(crate) fn get(&self, shader: &Shader) -> Result<Arc<Function>> {
        let mut compiled = self.compiled.lock();
        if let Some(function) = compiled.get(shader) {
            return Ok(function.clone());
        }
        let function = Function::compile(&self.context, &ptx::print(shader), &ptx::entry(shader))?;
        compiled.insert(shader.clone(), function.clone());
        Ok(function)
    }
}
