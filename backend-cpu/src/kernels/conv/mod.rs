//! Convolution and max pooling.
//!
//! | Module | Job |
//! |---|---|
//! | `direct`, `filter_panels` | A convolution with a constant weight, and that weight's layout |
//! | `implicit_gemm` | A convolution as a GEMM whose B is unfolded one panel at a time |
//! | `im2col` | Packing such a panel |
//! | `planes` | Depthwise convolution and max pooling, whose windows lie in one plane |

mod direct;
mod filter_panels;
mod im2col;
mod implicit_gemm;
mod planes;

use isobit_core::{Error, Lowering, Result, Site, register_kernel};
use isobit_ops::shape::{ConvShape, WindowAxis};

use self::direct::DirectKernel;
use super::CpuKernel;
use super::epilogue::Epilogue;
use crate::driver::CpuDriver;
use crate::simd::with_simd;

/// The depth, height and width of a call, with unit axes in front of those that it has.
type Axes = [WindowAxis; 3];

fn three_axes(given: &[WindowAxis]) -> Axes {
    let mut axes = [WindowAxis::UNIT; 3];
    axes[3 - given.len()..].copy_from_slice(given);
    axes
}

fn product(axes: &Axes, size: impl Fn(&WindowAxis) -> usize) -> usize {
    axes.iter().map(size).product()
}

fn lower(site: &Site<'_>) -> Result<Lowering> {
    let cpu = site.driver::<CpuDriver>()?;
    let shape = ConvShape::of(site.call())?;
    let axes = three_axes(&shape.axes);
    let epilogue = Epilogue::of(cpu.isa, site.call(), product(&axes, |axis| axis.output))?;
    let is_depthwise = shape.channels == 1 && shape.filters <= planes::MAX_FILTERS;
    match planes::PhaseLayout::new(&axes).filter(|_| is_depthwise) {
        Some(layout) => {
            with_simd!(cpu.isa, |simd| planes::depthwise(simd, &shape, layout, epilogue))
                .lower(site)
        }
        None => {
            with_simd!(cpu.isa, |simd| implicit_gemm::work(simd, &shape, epilogue, cpu.threads))
                .lower(site)
        }
    }
}

fn lower_prepacked(site: &Site<'_>) -> Result<Lowering> {
    if !site.is_constant(1) {
        return Err(Error::unsupported("the weight is not a constant"));
    }
    let cpu = site.driver::<CpuDriver>()?;
    let shape = ConvShape::of(site.call())?;
    let kernel = with_simd!(cpu.isa, |simd| DirectKernel::new(simd, &shape, cpu.threads))
        .map_err(Error::unsupported)?;
    let epilogue =
        Epilogue::of(cpu.isa, site.call(), shape.axes.iter().map(|axis| axis.output).product())?;
    let panels = kernel.panels;
    Ok(with_simd!(cpu.isa, |simd| kernel.work(simd, epilogue)).lower(site)?.with_layout(1, panels))
}

register_kernel! {
    CpuKernel::prepacked("conv-packed", "conv", lower_prepacked),
    CpuKernel::prepacked("conv_chain-packed", "conv_chain", lower_prepacked),
    CpuKernel::new("conv", lower),
    CpuKernel::new("conv_chain", lower),
    kernel!("max_pool", |simd, call| planes::max_pool(simd, call)?),
}
