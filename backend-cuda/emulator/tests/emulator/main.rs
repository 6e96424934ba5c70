//! The emulator, driven through its C functions.

mod arithmetic;
mod control;
mod driver;
mod faults;
mod gpu;
mod graphs;
mod jit;
mod mma;
mod races;
mod settings;
