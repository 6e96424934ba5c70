//! A step allocates nothing, on any thread. The counter is global, so this test has a process to itself.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use isobit::models::Model;
use isobit::{DType, Device, DeviceOptions, Graph, Instance, Ops, Sampling};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's duties are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The fewest allocations in a round of steps. A thread that is still starting may disturb one round.
fn allocations(mut step: impl FnMut(i32) -> isobit::Result<()>) -> usize {
    let mut round = || {
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        (0..200).try_for_each(&mut step).unwrap();
        ALLOCATIONS.load(Ordering::Relaxed) - before
    };
    [round(), round(), round()].into_iter().min().unwrap()
}

fn set_all(instance: &mut Instance, inputs: &[(&str, &[i32])]) -> isobit::Result<()> {
    inputs.iter().try_for_each(|(name, values)| instance.set_values(name, values))
}

#[test]
fn decoding_and_sampling_allocate_nothing() -> isobit::Result<()> {
    let device = Device::open_with("cpu", &DeviceOptions::new().with("threads", 2))?;
    let model = Model::load("random:tiny", &device)?;
    let mut decode = model.decode_program().instance()?;
    let mut token = [1];
    let pages = Vec::from_iter(0..model.context().div_ceil(128) as i32);
    let decoding = allocations(|at| {
        set_all(
            &mut decode,
            &[
                ("tokens", &token),
                ("positions", &[at]),
                ("slots", &[at]),
                ("visible", &[at + 1]),
                ("tables", &pages),
            ],
        )?;
        decode.step().and_then(|()| decode.get_values("token", &mut token))
    });

    let mut g = Graph::new();
    let (ids, key) = (g.input("logits", DType::I32, [5000])?, g.input("key", DType::I32, [4])?);
    let logits = g.cast(ids, DType::F32)?;
    let drawn = g.sample(logits, key, Sampling::temperature(900.0).top_p(0.9))?;
    g.output("token", drawn)?;
    let (mut sample, logits) =
        (device.compile(&g)?.instance()?, (0..5000).map(|i| i * 7919 % 5003).collect::<Vec<_>>());
    let sampling = allocations(|at| {
        set_all(&mut sample, &[("logits", &logits), ("key", &[1, 0, 0, at])])
            .and_then(|()| sample.step())
    });

    assert_eq!((decoding, sampling), (0, 0));
    Ok(())
}
