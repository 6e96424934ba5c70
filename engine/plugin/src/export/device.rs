//! A Rust driver behind the functions of a device.

use std::ffi::{c_char, c_void};
use std::sync::Arc;
use std::time::Duration;

use isobit_core::{
    Binding, Buffer, Driver, EnergyCounter, Error, Executable, Hardware, Launch, Result, RunContext,
};

use super::kernel::Lowered;
use super::{backend, handle, release};
use crate::abi::{self, Arena, List, Opaque, Status, Table};
use crate::options;
use crate::status::answer;

pub(super) struct Opened {
    pub(super) driver: Arc<dyn Driver>,
    counter: Option<Arc<dyn EnergyCounter>>,
    _arena: Arena,
}

type Memory = Arc<dyn Buffer>;

struct ExportedExecutable {
    executable: Box<dyn Executable>,
    times: Vec<Duration>,
}

pub(super) unsafe extern "C" fn open(
    data: Opaque,
    words: *const abi::Text,
    out: *mut abi::Device,
    error: *mut c_char,
) -> Status {
    // SAFETY: the host's duties. `out` is checked for size, and keeps it.
    unsafe {
        answer(error, || {
            let (size, mut arena) = (abi::table(out)?.size, Arena::default());
            let driver = backend(data).open(&options::read(words)?)?;
            let info = driver.info();
            let counter = info.energy_counter().cloned();
            let meter = counter.as_ref().map(|counter| abi::Meter {
                name: arena.text(counter.name()),
                range: counter.range().unwrap_or(0),
                is_modelled: counter.is_modelled().into(),
                read: Some(read_meter),
                ..Table::empty()
            });
            out.write(abi::Device {
                size,
                description: arena
                    .text(&[&[info.description().to_string()], info.details()].concat().join("\n")),
                cpu_threads: if let Hardware::Cpu { threads, .. } = *info.hardware() {
                    threads
                } else {
                    0
                },
                meter: meter.map_or(std::ptr::null(), |meter| arena.one(meter)),
                state: handle(Opened { driver, counter, _arena: arena }),
                close: Some(release::<Opened>),
                allocate: Some(allocate),
                deallocate: Some(give_back::<Memory>),
                write: Some(write),
                read: Some(read),
                link: Some(link),
                unlink: Some(give_back::<ExportedExecutable>),
                submit: Some(submit),
            });
            Ok(())
        })
    }
}

unsafe extern "C" fn give_back<T>(_: Opaque, handle: Opaque) {
    // SAFETY: the host's duties.
    unsafe { release::<T>(handle) }
}

unsafe extern "C" fn read_meter(
    device: Opaque,
    microjoules: *mut u64,
    error: *mut c_char,
) -> Status {
    // SAFETY: the host's duties.
    unsafe {
        let counter = (*device.cast::<Opened>()).counter.as_ref();
        answer(error, || {
            counter
                .ok_or_else(|| Error::invalid("no meter"))?
                .read()
                .map(|value| microjoules.write(value))
        })
    }
}

unsafe extern "C" fn allocate(
    device: Opaque,
    bytes: usize,
    usage: u32,
    buffer: *mut Opaque,
    error: *mut c_char,
) -> Status {
    // SAFETY: the host's duties.
    unsafe {
        answer(error, || {
            let memory: Memory = (*device.cast::<Opened>())
                .driver
                .allocate(bytes, abi::numbered(&abi::USAGES, "usage", usage)?)?;
            buffer.write(handle(memory));
            Ok(())
        })
    }
}

unsafe extern "C" fn write(
    _: Opaque,
    buffer: Opaque,
    offset: usize,
    from: *const c_void,
    bytes: usize,
    error: *mut c_char,
) -> Status {
    // SAFETY: the host's duties, which are those of `Buffer::write`.
    unsafe {
        answer(error, || (*buffer.cast::<Memory>()).write(offset, abi::slice(from.cast(), bytes)?))
    }
}

unsafe extern "C" fn read(
    _: Opaque,
    buffer: Opaque,
    offset: usize,
    to: Opaque,
    bytes: usize,
    error: *mut c_char,
) -> Status {
    // SAFETY: the host's duties, which are those of `Buffer::read`.
    unsafe {
        answer(error, || {
            (*buffer.cast::<Memory>())
                .read(offset, std::slice::from_raw_parts_mut(to.cast(), bytes))
        })
    }
}

/// # Safety
/// The table is whole, and its handles are ours.
unsafe fn read_launch(launch: &abi::Launch) -> Result<Launch> {
    // SAFETY: the caller's duty.
    unsafe {
        let Lowered { call, lowering, .. } = &*launch.lowering.cast();
        let bind = |table: &abi::Binding| {
            Binding::new((*table.buffer.cast::<Memory>()).clone(), table.offset, table.bytes)
        };
        let all = |list, count| {
            abi::list(list, count).map(|tables| tables.into_iter().map(bind).collect())
        };
        let (inputs, outputs) =
            (all(launch.inputs, call.inputs().len())?, all(launch.outputs, call.outputs().len())?);
        let scratch = (!launch.scratch.is_null())
            .then(|| abi::table(launch.scratch).map(bind))
            .transpose()?;
        Ok(Launch::new(call.clone(), lowering.clone(), inputs, outputs, scratch))
    }
}

unsafe extern "C" fn link(
    device: Opaque,
    launches: List<abi::Launch>,
    count: usize,
    step: *mut Opaque,
    error: *mut c_char,
) -> Status {
    // SAFETY: the host's duties.
    unsafe {
        answer(error, || {
            let launches =
                abi::list(launches, count)?.into_iter().map(|launch| read_launch(launch));
            let executable =
                (*device.cast::<Opened>()).driver.link(launches.collect::<Result<_>>()?)?;
            step.write(handle(ExportedExecutable {
                executable,
                times: vec![Duration::ZERO; count],
            }));
            Ok(())
        })
    }
}

/// `Executable::run` waits, so the step is done before this returns.
unsafe extern "C" fn submit(
    _: Opaque,
    step: Opaque,
    run: *const abi::Run,
    error: *mut c_char,
) -> Status {
    // SAFETY: the host's duties, which are those of `Executable::run`.
    unsafe {
        answer(error, || {
            let (ExportedExecutable { executable, times }, run) =
                (&mut *step.cast(), abi::table(run)?);
            if run.nanoseconds.is_null() {
                executable.run(&mut RunContext::default())?;
            } else {
                executable.run(&mut RunContext::timed(times))?;
                times
                    .iter()
                    .enumerate()
                    .for_each(|(i, time)| run.nanoseconds.add(i).write(time.as_nanos() as u64));
            }
            run.done.inspect(|done| done(run.context, 0, std::ptr::null()));
            Ok(())
        })
    }
}
