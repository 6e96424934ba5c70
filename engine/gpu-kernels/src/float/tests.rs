//! Soft float against the host. With constant arguments, constant folding computes a routine as it is recorded.

use isobit_core::float::{self, canonical_bits, soft_fma};
use isobit_ops::host::Random;

use super::{convert, soft};
use crate::check::hard_cases::hard_triple;
use crate::ir::Scalar;
use crate::lang::U32;

fn folded(word: U32) -> u32 {
    let Scalar::Word(word) = word.0 else { panic!("the routine did not fold") };
    word
}

#[test]
fn integer_arithmetic_gives_the_bits_of_ieee() {
    let mut random = Random::new(1, 0);
    let misrounded_elsewhere = [0x9700_0800, 0x1cff_f001, 0x0001_0002];
    let triples = std::iter::repeat_with(|| hard_triple(&mut random, 0..=255));
    for triple in triples.take(300_000).chain([misrounded_elsewhere]) {
        let [a, b, c] = triple.map(U32::from);
        let [x, y, z] = triple.map(f32::from_bits);
        let got = [soft::add(a, c), soft::mul(a, b), soft::fma(a, b, c), soft::div(c, a)];
        let expected = [x + z, x * y, soft_fma(x, y, z), z / x];
        assert_eq!(got.map(folded), expected.map(canonical_bits), "{triple:08x?}");
        assert_eq!(folded(soft::sqrt(a)), canonical_bits(x.sqrt()), "{triple:08x?}");
    }
}

#[test]
fn integer_casts_give_the_bits_of_the_contract() {
    for half in 0..=u16::MAX {
        let with_upper_bits = U32::from(0xabcd_0000 | u32::from(half));
        let got = f32::from_bits(folded(convert::f16_to_f32(with_upper_bits)));
        assert_eq!(canonical_bits(got), canonical_bits(float::widen_f16(half)), "{half:04x}");
    }
    let mut random = Random::new(2, 0);
    for bits in (0..100_000).flat_map(|_| hard_triple(&mut random, 0..=255)) {
        let word = U32::from(bits);
        let x = f32::from_bits(bits);
        let f16 = u32::from(float::narrow_f16(x));
        let bf16 = u32::from(float::narrow_bf16(x));
        assert_eq!(folded(convert::f32_to_f16(word)), f16, "{bits:08x}");
        assert_eq!(folded(convert::f32_to_bf16(word)), bf16, "{bits:08x}");
        assert_eq!(folded(convert::f32_to_i32(word)), x as i32 as u32, "{bits:08x}");
        let int = bits as i32 >> (bits % 32);
        assert_eq!(folded(convert::i32_to_f32((int as u32).into())), (int as f32).to_bits());
    }
}
