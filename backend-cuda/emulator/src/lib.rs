//! A strict stand-in for NVIDIA's `libcuda.so`, for tests: it parses PTX text and interprets it.
//!
//! It follows NVIDIA's PTX ISA and driver API documents and shares no code with the rest of the
//! workspace, so it is a second opinion on the code that writes PTX. Much of what those documents
//! leave undefined is an error here, and `cuGetErrorString` gives the details of the latest error
//! with a given code.
//!
//! Streams run eagerly, so it cannot see a missing synchronisation between streams or with the
//! host. Nor does it see a read of a register that only some other path writes.
//!
//! | Module | Job |
//! |---|---|
//! | `api` | The exported C functions |
//! | `settings` | The `ISOBIT_EMULATOR_*` environment variables |
//! | `defects` | Wrong compilation and silent aborts, on request |
//! | `driver` | Initialisation, devices and the current context |
//! | `context` | What a context owns, and its sticky fault |
//! | `stream` | Streams and their captures |
//! | `work` | Launches, copies and fills, whether run at once or kept in a graph |
//! | `memory` | Allocations, their addresses and which of their bytes are written |
//! | `ptx` | From text to kernels |
//! | `kernel` | The decoded form of a kernel |
//! | `machine` | Running a kernel, a warp at a time |
//! | `error` | Result codes and their details |
//!
//! The first `cuInit` of a process reads these variables:
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `ISOBIT_EMULATOR_MEMORY` | Bytes of memory on each device | 8 GiB |
//! | `ISOBIT_EMULATOR_DRIVER_VERSION` | The driver's version, which limits `.version` | 12040 |
//! | `ISOBIT_EMULATOR_CAPABILITY` | The compute capability, which limits `.target` | 75 |
//! | `ISOBIT_EMULATOR_DEVICES` | The number of devices | 1 |
//! | `ISOBIT_EMULATOR_JIT_ERROR` | Text with which every module load fails | |
//! | `ISOBIT_EMULATOR_UNFUSED` | An entry, such as `isobit_exp`, in which `fma` rounds its product first | |
//! | `ISOBIT_EMULATOR_UNFUSED_INDEX` | The only `fma` of that entry that does so, counted from 0 | All |
//! | `ISOBIT_EMULATOR_ABORT` | An entry, `upload`, `download` or `fill`. It and all work up to the next wait are dropped, with no error | |
//! | `ISOBIT_EMULATOR_DEFECTIVE_DEVICE` | The only device that has those defects | All |
//! | `ISOBIT_EMULATOR_LOG` | A file that gains a line with the name of each call | |
//! | `ISOBIT_EMULATOR_COUNTS` | A file that gains a line of JSON for each launch: its `kernel`, `blocks` and `threads`, and in `buffers`, the `size`, `loads` and `stores` of the allocation of each pointer | |
//! | `ISOBIT_EMULATOR_WATTS` | The power of device 0, of which device n draws n + 1 times. With 0 there is no energy counter | 100 |

mod api;
mod context;
mod defects;
mod driver;
mod error;
mod kernel;
mod machine;
mod memory;
mod ptx;
mod settings;
mod stream;
mod work;

pub use api::*;
