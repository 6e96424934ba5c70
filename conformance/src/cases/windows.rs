//! Convolution and pooling.

use isobit_core::{Result, ensure};

use super::around;
use super::epilogues::{self, EPILOGUES};
use crate::{Cases, Draw, Example};

/// A kernel's size, a stride, a dilation, and the padding before and after, along one axis.
type Slide = [usize; 5];

/// The first few are those of real models.
const SLIDES: [Slide; 12] = [
    [3, 1, 1, 1, 1],
    [1, 1, 1, 0, 0],
    [3, 2, 1, 1, 1],
    [1, 2, 1, 0, 0],
    [7, 2, 1, 3, 3],
    [4, 4, 1, 0, 0],
    [3, 1, 2, 2, 2],
    [2, 2, 1, 0, 1],
    [3, 1, 1, 2, 0],
    [2, 3, 1, 0, 0],
    [3, 2, 3, 1, 2],
    [4, 3, 2, 3, 1],
];

/// A form is a slide for the last axis, and how many places later in the list each axis before it takes its own.
fn slides(form: usize, axes: usize) -> Vec<Slide> {
    let skip = form / SLIDES.len();
    (0..axes).rev().map(|axis| SLIDES[(form + axis * skip) % SLIDES.len()]).collect()
}

fn setting(slides: &[Slide], which: usize) -> Vec<usize> {
    slides.iter().map(|slide| slide[which]).collect()
}

fn with_slides(example: Example, slides: &[Slide]) -> Example {
    example
        .with("stride", &setting(slides, 1)[..])
        .with("dilation", &setting(slides, 2)[..])
        .with("padding", &[setting(slides, 3), setting(slides, 4)].concat()[..])
}

/// An input's size along an axis that has this many windows. Some have elements past the last window.
fn input_size(windows: usize, [kernel, stride, dilation, before, after]: Slide) -> Result<usize> {
    ensure!(windows > 0, "a case has a window");
    let padded = (windows - 1) * stride + (kernel - 1) * dilation + 1 + windows % stride;
    ensure!(padded > before + after, "the padding leaves no input");
    Ok(padded - before - after)
}

/// The spatial axes of an input, where a `height` of 0 means one axis and a `depth` of 0 means two.
fn image(sizes: [usize; 3], form: usize) -> Result<(Vec<usize>, Vec<Slide>)> {
    let absent = sizes[..2].iter().take_while(|&&size| size == 0).count();
    let slides = slides(form, 3 - absent);
    let sizes = sizes[absent..].iter().zip(&slides).map(|(&n, &slide)| input_size(n, slide));
    Ok((sizes.collect::<Result<_>>()?, slides))
}

pub(super) fn cases() -> Vec<Cases> {
    let mut all = vec![
        dense(),
        constant(),
        depthwise(),
        volumes(),
        cropped(),
        transposed(),
        with_epilogues(),
    ];
    all.extend(["max_pool", "argmax_pool", "avg_pool"].map(pool));
    all
}

/// `channels` and `filters` are those of one group, and `windows` are the output's sizes.
fn conv(
    [images, groups, channels, filters]: [usize; 4],
    windows: [usize; 3],
    form: usize,
    draw: &mut Draw,
) -> Result<Example> {
    let (sizes, slides) = image(windows, form)?;
    let x = draw.floats(&[vec![images, groups * channels], sizes].concat())?;
    let weight = draw.floats(&[vec![groups * filters, channels], setting(&slides, 0)].concat())?;
    Ok(with_slides(Example::new([x, weight]), &slides).with("groups", groups))
}

fn dense() -> Cases {
    Cases::new("conv", "dense", |[groups, channels, filters, height, width, form], draw| {
        let example = conv([2, groups, channels, filters], [0, height, width], form, draw)?;
        Ok(example.batched(&[(0, 0)], 0))
    })
    .sizes([[1, 15, 7, 3, 7, 0]])
    .model_shapes((0..SLIDES.len()).map(|form| [1 + form % 2, 3, 5, 5, 14, form]))
    .edges((12..36).map(|form| [1 + form % 3, 2, 3, form % 2 * 4, 19, form]))
    .edges([[1, 0, 3, 2, 5, 0], [1, 2, 0, 2, 5, 0], [2, 1, 9, 4, 6, 0]])
    .edges(around(&[16, 32, 64]).map(|width| [1, 2, 1 + width % 13, 0, width, width % 3]))
    // More than one packed slice of the inner axis, and more than one block of filters.
    .limits([[1, 75, 2, 2, 9, 0], [1, 700, 2, 1, 5, 1], [1, 2, 100, 7, 7, 0]])
    .extended((1..=70).map(|width| [1, 3, 7, 3, width, width % 5]))
    .timed([[1, 64, 64, 28, 28, 0], [1, 256, 64, 28, 28, 1]])
    // The decomposition unfolds a few rows at a time.
    .thorough([[1, 64, 1, 130, 120, 0]])
    .up_to([3, 20, 20, 9, 30, 144])
}

/// A constant weight with enough filters to fill vectors, as in a model.
fn constant() -> Cases {
    Cases::new("conv", "constant", |[groups, channels, filters, height, width, form], draw| {
        let example = conv([2, groups, channels, filters], [0, height, width], form, draw)?;
        Ok(example.constant(1).batched(&[(0, 0)], 0))
    })
    .sizes([[1, 15, 13, 2, 7, 0]])
    .edges((0..24).map(|form| {
        [1 + form % 2, 1 + form % 3, [16, 29, 48, 60, 77][form % 5], form % 3 * 2, 1 + form, form]
    }))
    // Several blocks of windows, and several chunks.
    .limits([[1, 1, 12, 23, 23, 2], [1, 300, 16, 1, 7, 1]])
    .extended((1..=70).map(|size| [1, 3, 60 + size, 2, size, size % 5]))
    .timed([[1, 64, 64, 28, 28, 0], [1, 256, 256, 14, 14, 1]])
    .up_to([2, 20, 70, 5, 12, 144])
}

fn depthwise() -> Cases {
    Cases::new("conv", "depthwise", |[groups, filters, height, width, form], draw| {
        Ok(conv([2, groups, 1, filters], [0, height, width], form, draw)?.batched(&[(0, 0)], 0))
    })
    .sizes([[3, 1, 5, 15, 0]])
    .model_shapes((0..SLIDES.len()).map(|form| [3, 1 + form % 2, 7, 11, form]))
    .edges((12..30).map(|form| [2, 1 + form % 4, form % 2 * 4, 19, form]))
    // A plane of several bands, down and across.
    .limits([[1, 1, 70, 70, 7], [1, 1, 0, 4200, 2]])
    .extended((1..=70).map(|width| [5, 1, 3, width, width % 5]))
    .timed([[96, 1, 56, 56, 0]])
    .up_to([5, 4, 20, 30, 144])
}

fn volumes() -> Cases {
    Cases::new("conv", "volume", |[channels, depth, width, form], draw| {
        conv([1, 2, channels, 2], [depth, 3, width], form, draw)
    })
    .model_shapes([[1, 2, 9, 0], [2, 3, 5, 14], [2, 2, 6, 31]])
}

/// Negative padding, and a window of one plane that is longer than a chunk of rule 3 (dot product).
fn cropped() -> Cases {
    Cases::new("conv", "cropped", |[channels, kernel, crop], draw| {
        let x = draw.floats(&[1, channels, kernel + 2, kernel + crop + 20])?;
        let weight = draw.floats(&[2, channels, kernel, kernel])?;
        Ok(Example::new([x, weight]).with("padding", &[1, -(crop as i64), -1, 2][..]))
    })
    .model_shapes([[1, 13, 3], [2, 3, 5]])
}

fn transposed() -> Cases {
    Cases::new("conv_transpose", "f32", |[groups, channels, filters, height, width, form], draw| {
        let sizes = if height == 0 { vec![width] } else { vec![height, width] };
        let slides = slides(form, sizes.len());
        let x = draw.floats(&[vec![2, groups * channels], sizes].concat())?;
        let weight =
            draw.floats(&[vec![groups * channels, filters], setting(&slides, 0)].concat())?;
        let example = with_slides(Example::new([x, weight]), &slides).with("groups", groups);
        Ok(example.batched(&[(0, 0)], 0))
    })
    .sizes([[1, 35, 2, 3, 4, 2]])
    .edges((0..24).map(|form| [1 + form % 2, 3, 2, form % 3 * 2, 5, form]))
}

/// With more than 40 filters, the weight is a constant.
fn with_epilogues() -> Cases {
    Cases::new("conv_chain", "f32", |[groups, channels, filters, height, width, ending], draw| {
        let example = conv([2, groups, channels, filters], [0, height, width], 0, draw)?;
        let example = if filters > 40 { example.constant(1) } else { example };
        let shape = [2, groups * filters, height, width];
        epilogues::add(example, &shape[..], &[groups * filters, 1, 1], ending, draw)
    })
    .sizes([[1, 2, 7, 3, 7, 2]])
    .model_shapes(
        (0..EPILOGUES).flat_map(|ending| [[1, 2, 26, 5, 15, ending], [3, 1, 2, 5, 15, ending]]),
    )
    .model_shapes((0..EPILOGUES).map(|ending| [1 + ending % 2, 1, 45, 3, 7, ending]))
    .limits([[1, 75, 3, 2, 9, 2], [1, 1, 1, 70, 70, 3]])
    .up_to([3, 5, 30, 9, 30, EPILOGUES])
}

/// The bits of `flags` are `ceil_mode`, and for `avg_pool` whether the padding is left out of the count.
fn pool(op: &'static str) -> Cases {
    Cases::new(op, "f32", move |[depth, height, width, form, flags], draw| {
        let (sizes, slides) = image([depth, height, width], form)?;
        let x = draw.floats(&[vec![2, 3], sizes].concat())?;
        let mut example = with_slides(Example::new([x]), &slides)
            .with("kernel", &setting(&slides, 0)[..])
            .with("ceil_mode", flags & 1 == 1);
        if op == "avg_pool" {
            example = example.with("count_include_pad", flags & 2 == 0);
        }
        Ok(example.batched(&[(0, 0)], 0))
    })
    .sizes([[0, 4, 17, 2, 0]])
    .edges((0..24).map(|form| [0, form % 3 * 3, 7, form, form / 2 % 4]))
    .edges([[2, 3, 5, 2, 1], [3, 3, 3, 19, 2]])
    .limits((op == "max_pool").then_some([0, 70, 70, 7, 0]))
    .timed((op == "max_pool").then_some([0, 224, 224, 2, 0]))
}
