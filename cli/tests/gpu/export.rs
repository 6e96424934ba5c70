use std::collections::BTreeMap;

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::{expect_error, isobit};

/// The text of each file that an export names, by its path in the folder.
fn export(line: &str) -> BTreeMap<String, String> {
    let folder = tempfile::tempdir().unwrap();
    let output =
        isobit(&format!("export {line} -o out")).current_dir(folder.path()).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    let read = |path: &str| {
        (path[4..].to_string(), std::fs::read_to_string(folder.path().join(path)).unwrap())
    };
    String::from_utf8(output.stdout).unwrap().lines().map(read).collect()
}

/// Validates with no optional capability, so without f16, and writes both other languages.
fn translate(name: &str, wgsl: &str) {
    let module =
        naga::front::wgsl::parse_str(wgsl).unwrap_or_else(|error| panic!("{name}: {error}"));
    let info = Validator::new(ValidationFlags::all(), Capabilities::empty())
        .validate(&module)
        .expect(name);
    let options = msl::Options { lang_version: (2, 1), ..Default::default() };
    let (metal, translation) =
        msl::write_string(&module, &info, &options, &Default::default()).expect(name);
    assert!(translation.entry_point_names[0].is_ok() && metal.contains("kernel void"), "{name}");
    let (mut text, options, pipeline) =
        (String::new(), hlsl::Options::default(), Default::default());
    let reflection =
        hlsl::Writer::new(&mut text, &options, &pipeline).write(&module, &info, None).expect(name);
    assert!(reflection.entry_point_names[0].is_ok() && text.contains("[numthreads("), "{name}");
}

/// No driver here contracts or divides badly, so only the text can show that others would be kept from it.
#[test]
fn guarded_shaders_fence_every_float_operand_and_never_divide_natively() {
    let (shaders, mut native) = (export("wgsl --all"), 0);
    assert!(shaders.keys().any(|name| name.starts_with("matmul_tiled")));
    for (name, text) in &shaders {
        translate(name, text);
        for line in text.lines().filter(|line| line.contains("f32")) {
            let fence = if line.contains("fma(") { " ^ fma_zero)" } else { " ^ zero)" };
            let operands = line.matches("f32").count();
            let operations =
                [" + ", " * ", "fma("].iter().map(|op| line.matches(op).count()).sum::<usize>();
            assert!(operands >= 2 && line.matches(fence).count() == operands, "{name}: {line}");
            assert!(operations == 1 && line.contains("= bitcast<u32>("), "{name}: {line}");
            native += 1;
        }
        assert_eq!(
            text.contains("fma("),
            text.contains("exact_fma("),
            "{name} has no integer path"
        );
    }
    assert!(native > 1000);
}

#[test]
fn integer_shaders_have_no_floats_and_relaxed_ones_translate_too() {
    for (name, text) in export("wgsl --all --arithmetic integer") {
        translate(&name, &text);
        assert!(!text.contains("f32"), "{name}");
    }
    let relaxed = export("wgsl --all --allow-bounded");
    relaxed.iter().for_each(|(name, text)| translate(name, text));
    assert!(relaxed.values().any(|text| text.contains("(sqrt(")));
}

#[test]
fn every_float_instruction_in_the_ptx_rounds_as_the_contract_does_and_no_integer_is_divided() {
    let mut seen = std::collections::BTreeSet::new();
    for text in export("ptx --all --arch sm_80").values() {
        assert!(!text.contains("div.u32"));
        let instructions =
            text.split_whitespace().filter(|word| word.contains(".f32") || word.contains(".f16"));
        seen.extend(instructions.map(str::to_string));
    }
    let expected = [
        "add.rn.f32",
        "cvt.f32.f16",
        "cvt.rn.f16.f32",
        "cvt.rn.f32.s32",
        "cvt.rzi.s32.f32",
        "div.rn.f32",
        "fma.rn.f32",
        "mul.rn.f32",
        "setp.eq.f32",
        "setp.le.f32",
        "setp.lt.f32",
        "sqrt.rn.f32",
    ];
    assert_eq!(Vec::from_iter(seen), expected);
}

#[test]
fn the_tiled_matmul_of_wgpu_reads_its_tiles_four_words_at_a_time() {
    let files = export("wgsl --op matmul --shape 64x64 --shape 64x64:bf16:constant");
    let (_, text) = files.iter().find(|(name, _)| name.starts_with("matmul_tiled")).unwrap();
    for tile in ["s0", "s1"] {
        assert!(text.contains(&format!("var<workgroup> {tile}: array<vec4<u32>,")), "{tile}");
        let loads: Vec<_> =
            text.lines().filter(|line| line.contains(&format!("= {tile}["))).collect();
        assert!(loads.len() == 16 && loads.iter().all(|line| !line.contains("][")), "{loads:?}");
    }
}

#[test]
fn tensor_cores_take_int8_products_from_sm_80() {
    for (arch, has_mma) in [("sm_75", false), ("sm_80", true), ("sm_90a", true)] {
        let line = format!(
            "ptx --op linear_int8 --shape 256x256 --shape 64x256:q4_k:constant --arch {arch}"
        );
        let ptx = Vec::from_iter(export(&line).into_values()).concat();
        assert_eq!(
            [ptx.contains("mma.sync"), ptx.contains(".target sm_80")],
            [has_mma; 2],
            "{arch}"
        );
    }
}

#[test]
fn a_model_exports_each_shader_that_its_steps_launch() {
    let files = export("wgsl --model random:tiny");
    for step in ["decode", "prefill"] {
        let launches = &files[&format!("{step}/launches.txt")];
        assert!(launches.contains("program=silu(0);mul(2,1)"), "{launches}");
        for line in launches.lines().filter_map(|line| line.strip_prefix("  ")) {
            assert!(
                files.contains_key(&format!("{step}/{}", line.split(':').next().unwrap())),
                "{line}"
            );
        }
    }
}

#[test]
fn one_op_exports_at_its_shapes_and_bad_ones_are_errors() {
    let files = export(
        "ptx --op matmul --shape 1x576 --shape 1536x576:bf16:constant --set transpose_b=true",
    );
    let kernels: Vec<_> = files.keys().map(|name| name.split(['-', '.']).next().unwrap()).collect();
    assert_eq!(kernels, ["finish", "launches", "matmul_gemv", "transfer"]);
    for (line, words) in [
        ("--op matmul --shape 2x3 --shape 2x3", "inner sizes differ"),
        ("--op neg --shape 2xthree", "--shape takes sizes"),
        ("--op neg --shape 2:f64", "f64"),
        ("--op neg --shape 2 --arithmetic integer", "no option `arithmetic`"),
        ("--op neg --shape 2 --arch sm_70", "`arch` is sm_75 or a later one"),
        ("--model random:tiny --set axis=0", "--set goes with --op"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        expect_error(
            isobit(&format!("export ptx {line} -o out")).current_dir(folder.path()),
            words,
        );
        assert!(!folder.path().join("out").exists());
    }
}
