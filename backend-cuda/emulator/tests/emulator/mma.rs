//! The emulator follows the PTX ISA's formulas for `mma`. These tests place the elements by a second source, the
//! layouts of CUTLASS's `cute/atom/mma_traits_sm80.hpp`.

use crate::gpu::{Gpu, assert_fails, call, kernel};
use crate::settings::in_fresh_process;

/// The sizes and strides that take a lane, and then the index of one of its values, to a column-major position.
type Layout = [&'static [(usize, usize)]; 2];

const A_K32: Layout = [&[(4, 64), (8, 1)], &[(4, 16), (2, 8), (2, 256)]];
const A_K16: Layout = [&[(4, 64), (8, 1)], &[(4, 16), (2, 8)]];
/// B is taken as N × K.
const B_K32: Layout = [&[(4, 32), (8, 1)], &[(4, 8), (2, 128)]];
const B_K16: Layout = [&[(4, 32), (8, 1)], &[(4, 8)]];
const C: Layout = [&[(4, 32), (8, 1)], &[(2, 16), (2, 8)]];

fn position(layout: Layout, lane: usize, value: usize) -> usize {
    let mut position = 0;
    for (modes, mut index) in layout.into_iter().zip([lane, value]) {
        for (size, stride) in modes {
            position += index % size * stride;
            index /= size;
        }
    }
    position
}

fn element(seed: usize, position: usize) -> i8 {
    ((seed + position) * (position + 17) * 2_654_435 / 4096) as i8
}

fn register(layout: Layout, seed: usize, lane: usize, index: usize) -> u32 {
    let byte = |byte| element(seed, position(layout, lane, 4 * index + byte)) as u8;
    u32::from_le_bytes([0, 1, 2, 3].map(byte))
}

/// Each lane has three vectors: A, B and C. The result replaces A, in memory and in its registers.
fn program(k: usize) -> String {
    let operands = if k == 32 { "{%r1, %r2, %r3, %r4}, {%r5, %r6}" } else { "{%r1, %r2}, {%r5}" };
    kernel(&format!(
        "mad.wide.u32 %rd1, %r0, 48, %rd0;
        ld.global.v4.b32 {{%r1, %r2, %r3, %r4}}, [%rd1];
        ld.global.v4.b32 {{%r5, %r6, %r7, %r8}}, [%rd1+16];
        ld.global.v4.b32 {{%r9, %r10, %r11, %r12}}, [%rd1+32];
        mma.sync.aligned.m16n8k{k}.row.col.s32.s8.s8.s32 {{%r1, %r2, %r3, %r4}}, {operands},
            {{%r9, %r10, %r11, %r12}};
        st.global.v4.b32 [%rd1], {{%r1, %r2, %r3, %r4}};"
    ))
}

#[test]
fn fragments_have_the_layouts_of_cutlass() {
    in_fresh_process(&[("CAPABILITY", "80")], || {
        let gpu = Gpu::new();
        for (k, a, b) in [(32, A_K32, B_K32), (16, A_K16, B_K16)] {
            let mut words = Vec::new();
            for lane in 0..32 {
                words.extend((0..4).map(|index| register(a, 1, lane, index)));
                words.extend((0..4).map(|index| register(b, 2, lane, index)));
                words.extend((0..4).map(|index| 1000 * position(C, lane, index) as u32));
            }
            let buffer = gpu.upload(&words);
            let (_, function) = gpu.load(&program(k).replace("sm_75", "sm_80")).unwrap();
            gpu.launch(function, 1, 32, buffer).unwrap();
            let results = gpu.download(buffer, words.len()).unwrap();
            for (lane, results) in results.chunks(12).enumerate() {
                for (index, &result) in results[..4].iter().enumerate() {
                    let place = position(C, lane, index);
                    let term = |k: usize| {
                        i32::from(element(1, place % 16 + 16 * k))
                            * i32::from(element(2, place / 16 + 8 * k))
                    };
                    assert_eq!(result as i32, 1000 * place as i32 + (0..k).map(term).sum::<i32>());
                }
            }
        }
    });
}

#[test]
fn mma_needs_its_target_and_a_whole_warp() {
    in_fresh_process(&[("CAPABILITY", "80")], || {
        let gpu = Gpu::new();
        assert_fails(gpu.load(&program(32)), "needs .target sm_80");
        let (_, function) = gpu.load(&program(32).replace("sm_75", "sm_80")).unwrap();
        gpu.launch(function, 1, 31, gpu.upload(&[0; 12 * 32])).unwrap();
        assert_fails(call!(cuStreamSynchronize(gpu.stream)), "only lanes 0x7fffffff");
    });
}
