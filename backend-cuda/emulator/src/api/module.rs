//! Modules and launches.

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::Arc;

use super::device::write_text;
use super::{Handle, Out, context, context_outside_capture, give};
use crate::context::{Function, new_handle};
use crate::driver::Driver;
use crate::error::{Result, error, require};
use crate::kernel::Space;
use crate::machine::Launch;
use crate::ptx;
use crate::work::Work;

/// The `CUjit_option`s for a log's buffer and for its size.
const INFO_LOG: [u32; 2] = [3, 4];
const ERROR_LOG: [u32; 2] = [5, 6];

export! {
    /// Compiles PTX text. Of the options, only those for the logs have an effect.
    fn cuModuleLoadDataEx(
        module: Out<Handle>,
        image: *const c_void,
        option_count: u32,
        options: *mut u32,
        values: *mut *mut c_void,
    ) {
        let context = context()?;
        require!(!image.is_null(), InvalidValue, "the image is null");
        // SAFETY: the caller gives text that ends with a zero.
        let text = unsafe { CStr::from_ptr(image.cast()) };
        let kernels = ptx::compile(text.to_bytes(), &Driver::get()?.settings);
        if option_count > 0 {
            require!(!options.is_null() && !values.is_null(), InvalidValue, "the options are null");
            let errors = kernels.as_ref().err().map_or("", |error| &error.detail);
            // SAFETY: the caller gives this many options and values, and buffers of the sizes named.
            unsafe {
                let options = std::slice::from_raw_parts(options, option_count as usize);
                let values = std::slice::from_raw_parts_mut(values, option_count as usize);
                write_log(INFO_LOG, "", options, values);
                write_log(ERROR_LOG, errors, options, values);
            }
        }
        give(module, || {
            let (module, mut functions) = (new_handle(), HashMap::new());
            let mut objects = context.objects();
            for mut kernel in kernels? {
                context.defects.miscompile(&mut kernel);
                let name = kernel.name.clone();
                let function = Function { kernel: Arc::new(kernel), module };
                functions.insert(name, objects.functions.add(function));
            }
            objects.modules.0.insert(module, functions);
            Ok(module)
        })
    }

    /// Finds a kernel by name.
    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) {
        let context = context()?;
        require!(!name.is_null(), InvalidValue, "the name is null");
        // SAFETY: the caller gives a name that ends with a zero.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let found = context.objects().modules.get(module)?.get(&*name).copied();
        give(function, || found.ok_or_else(|| error!(NotFound, "the module has no kernel `{name}`")))
    }

    /// Frees a module and its functions.
    fn cuModuleUnload(module: Handle) {
        let context = context_outside_capture("unloading a module")?;
        let mut objects = context.objects();
        for function in objects.modules.remove(module)?.into_values() {
            objects.functions.remove(function)?;
        }
        Ok(())
    }

    /// Runs a kernel. A fault in it is reported by the next synchronisation.
    fn cuLaunchKernel(
        function: Handle,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        dynamic_shared: u32,
        stream: Handle,
        arguments: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) {
        let context = context()?;
        require!(extra.is_null(), NotSupported, "arguments in `extra` are not emulated");
        let (kernel, module) =
            context.objects().functions.get(function).map(|found| (found.kernel.clone(), found.module))?;
        // SAFETY: the caller gives a pointer to a value for each of the kernel's parameters.
        let parameters = unsafe { copy_arguments(&kernel.parameters, arguments) }?;
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let launch = Launch { kernel, grid, block, parameters };
        launch.check_limits(dynamic_shared)?;
        context.submit(stream, Work::Launch { launch, module })
    }
}

/// Fills a log if the options ask for it, and replaces its size with the length of the text.
///
/// # Safety
///
/// The log's buffer must be null, or as large as its size says.
unsafe fn write_log(log: [u32; 2], text: &str, options: &[u32], values: &mut [*mut c_void]) {
    let [Some(buffer), Some(size)] =
        log.map(|wanted| options.iter().position(|&option| option == wanted))
    else {
        return;
    };
    // The size is an `unsigned int` in the place of a pointer.
    let capacity = values[size].addr() as u32 as usize;
    if !values[buffer].is_null() && capacity > 0 {
        // SAFETY: the caller vouches for the capacity, which is not zero.
        let length = unsafe { write_text(text, values[buffer].cast(), capacity) };
        values[size] = ptr::without_provenance_mut(length);
    }
}

/// # Safety
///
/// `arguments` must be null or hold, for each parameter, null or a pointer to a value of its size.
unsafe fn copy_arguments(parameters: &Space, arguments: *mut *mut c_void) -> Result<Vec<u32>> {
    let mut words = vec![0_u32; parameters.words];
    for (index, parameter) in parameters.variables.iter().enumerate() {
        require!(!arguments.is_null(), InvalidValue, "the kernel's arguments are null");
        // SAFETY: there is a pointer for each parameter.
        let argument = unsafe { arguments.add(index).read() };
        require!(
            !argument.is_null(),
            InvalidValue,
            "the argument for `{}` is null",
            parameter.name
        );
        let place = words[parameter.first_word..].as_mut_ptr().cast::<u8>();
        // SAFETY: the argument has the parameter's size, for which `words` has room here.
        unsafe { place.copy_from(argument.cast(), parameter.bytes as usize) };
    }
    Ok(words)
}
