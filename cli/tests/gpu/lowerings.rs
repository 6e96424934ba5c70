//! Outside kernels that return a lowering which would read out of bounds.

use std::sync::OnceLock;

use isobit::extend::gpu::Code;
use isobit::extend::{Call, Kernel, Layout, Lowering, Op, Registry, Site};
use isobit::{Attrs, Device, DeviceOptions, Result, Tensor, TensorType};

use crate::defects::on_emulator;

type Lower = Box<dyn Fn(&Site<'_>) -> Result<Lowering> + Send + Sync>;

struct Outside(&'static str, Lower);

impl Kernel for Outside {
    fn name(&self) -> &str {
        "outside"
    }

    fn backend(&self) -> &str {
        "cuda"
    }

    fn op(&self) -> &str {
        self.0
    }

    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        self.1(site)
    }
}

/// An op with the types of `gather`, and no index check.
struct Unchecked(&'static str);

impl Op for Unchecked {
    fn name(&self) -> &str {
        self.0
    }

    fn arity(&self) -> std::ops::RangeInclusive<usize> {
        2..=2
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        Ok(call.inputs()[..1].to_vec())
    }
}

/// Turns indices that have been checked into others.
struct LargeIndices;

impl Layout for LargeIndices {
    fn key(&self) -> String {
        "large".into()
    }

    fn byte_len(&self, ty: &TensorType) -> usize {
        ty.byte_len()
    }

    fn pack(&self, _: &Tensor, packed: &mut [u8]) -> Result<()> {
        packed.fill(1);
        Ok(())
    }
}

fn built_in(id: &str, site: &Site<'_>) -> Result<Lowering> {
    Registry::linked()?.kernels().iter().find(|kernel| kernel.id() == id).unwrap().lower(site)
}

fn device_with(op: &'static str, lower: Lower) -> Result<Device> {
    let mut registry = Registry::linked()?.clone();
    registry.add_op(&Unchecked("my-gather"))?;
    registry.add_kernel(Box::leak(Box::new(Outside(op, lower))))?;
    Device::open_untested(&registry, "cuda", &DeviceOptions::new())
}

/// Lowers every node as it lowered its first.
fn forgetful(lower: Lower) -> Lower {
    let first = OnceLock::new();
    Box::new(move |site| first.get_or_init(|| lower(site)).clone())
}

#[track_caller]
fn assert_refused(device: &Device, op: &str, inputs: &[Tensor], words: &str) {
    let error = device.eval(op, inputs, &Attrs::new()).unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
}

fn ones(len: usize) -> Result<Tensor> {
    Tensor::new([len], &vec![1.0; len])
}

#[test]
fn a_built_in_lowering_runs_only_as_the_node_that_it_was_made_for() {
    on_emulator(&[&[]], |_| {
        let gather = || -> Lower { Box::new(|site| built_in("cuda/gather", site)) };
        let wild = [ones(2)?, Tensor::new([2], &[1 << 20, 0])?];
        let tame = [ones(2)?, Tensor::new([2], &[1, 0])?];
        let only_built_in = "lowers only the built-in op `gather`";
        assert_refused(&device_with("my-gather", gather())?, "my-gather", &wild, only_built_in);

        let mut registry = Registry::default();
        registry.add_op(&Unchecked("gather"))?;
        registry.add_backend(Registry::linked()?.backend("cuda")?)?;
        let device = Device::open_untested(&registry, "cuda", &DeviceOptions::new())?;
        assert_refused(&device, "gather", &wild, only_built_in);

        let device = device_with("gather", forgetful(gather()))?;
        assert_eq!(device.eval("gather", &tame, &Attrs::new())?, [ones(2)?]);
        let shorter = [ones(1)?, Tensor::new([1], &[0])?];
        assert_refused(&device, "gather", &shorter, "was made for gather(f32[2], i32[2])");

        let repacked: Lower =
            Box::new(|site| Ok(built_in("cuda/gather", site)?.with_layout(1, LargeIndices)));
        assert_refused(&device_with("gather", repacked)?, "gather", &tame, "layout of input 1");

        let starved: Lower = Box::new(|site| Ok(built_in("cuda/sum", site)?.with_scratch(4)));
        assert_refused(&device_with("sum", starved)?, "sum", &[ones(5000)?], "of scratch memory");
        Ok(())
    });
}

#[test]
fn ptx_runs_only_through_lower_and_with_the_arguments_that_it_declares() {
    let code = |parameters: &str| {
        let header = ".version 6.3\n.target sm_75\n.address_size 64";
        Code::new(
            format!("{header}\n.visible .entry idle({parameters}) {{ ret; }}"),
            "idle",
            [1; 3],
        )
    };
    let lowering = |code: Code| -> Lower {
        // SAFETY: the code touches no memory.
        Box::new(move |site| unsafe { code.clone().lower(site) })
    };
    on_emulator(&[&[]], |_| {
        let operands = ".param .u64 x, .param .u64 y";
        let x = [ones(2)?];
        for mismatched in [
            code(&format!("{operands}, .param .u64 z")),
            code(&format!("{operands}, .param .align 4 .b8 params[4000]")).with_params([1]),
            code(".param .u64 x"),
        ] {
            let device = device_with("neg", lowering(mismatched))?;
            assert_refused(&device, "neg", &x, "but the launch has 2 operands");
        }

        let device = device_with("neg", forgetful(lowering(code(operands))))?;
        device.eval("neg", &x, &Attrs::new())?;
        assert_refused(&device, "neg", &[ones(1)?], "was made for neg(f32[2])");

        let bare = code(operands);
        let device = device_with("neg", Box::new(move |_| Ok(Lowering::new(bare.clone()))))?;
        assert_refused(&device, "neg", &x, "must finish with `Code::lower`");
        Ok(())
    });
}
