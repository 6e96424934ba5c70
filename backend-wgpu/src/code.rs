//! Dispatching WGSL that a user's kernel supplies. Unlike the recorded shaders, it keeps wgpu's bounds and loop checks.

use std::collections::HashMap;
use std::num::NonZeroU64;

use isobit_core::{Launch, Result, ensure};
use isobit_gpu_kernels::Code;
use parking_lot::Mutex;

use crate::context::Context;
use crate::memory::{ALIGNMENT, Memory};
use crate::pipeline::Pipeline;
use crate::step::BoundDispatch;

/// The text, the entry, and whether each operand is written.
type Key = (String, String, Vec<bool>);

#[derive(Default)]
pub(crate) struct CodePipelines(Mutex<HashMap<Key, Pipeline>>);

impl CodePipelines {
    pub(crate) fn dispatch(
        &self,
        context: &Context,
        launch: &Launch,
        code: &Code,
    ) -> Result<BoundDispatch> {
        let most = context.limits.max_compute_workgroups_per_dimension;
        ensure!(
            code.groups.iter().all(|&groups| groups <= most),
            "{:?} passes the limit of {most} groups an axis",
            code.groups
        );
        let key = (
            code.text.clone(),
            code.entry.clone(),
            Code::operands(launch).map(|(_, written)| written).collect(),
        );
        let pipeline = match self.0.lock().entry(key) {
            std::collections::hash_map::Entry::Occupied(known) => known.get().clone(),
            std::collections::hash_map::Entry::Vacant(new) => {
                let compiled = compile(context, new.key())
                    .map_err(|error| error.about(format_args!("compiling `{}`", code.entry)))?;
                new.insert(compiled).clone()
            }
        };

        let size = (4 * code.params.len()).max(1).next_multiple_of(16) as u64;
        let params =
            context.buffer(size, wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST)?;
        context.write(&params, 0, bytemuck::cast_slice(&code.params))?;
        let mut ranges = vec![(params, 0, size)];
        for (binding, _) in Code::operands(launch) {
            let len = binding.byte_len().max(1).next_multiple_of(ALIGNMENT);
            ranges.push((
                binding.buffer::<Memory>()?.buffer.clone(),
                binding.offset() as u64,
                len as u64,
            ));
        }
        BoundDispatch::new(context, pipeline, &ranges, code.groups)
    }
}

/// The layout is stated, since a derived one would lack the bindings that the code does not use.
fn compile(context: &Context, (text, entry, written): &Key) -> Result<Pipeline> {
    let kinds =
        written.iter().map(|&written| wgpu::BufferBindingType::Storage { read_only: !written });
    let describe = |(binding, ty)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty,
            has_dynamic_offset: false,
            min_binding_size: None::<NonZeroU64>,
        },
        count: None,
    };
    let entries: Vec<_> = (0..)
        .zip([wgpu::BufferBindingType::Uniform].into_iter().chain(kinds))
        .map(describe)
        .collect();
    let device = &context.device;
    context.checked(|| {
        let source = wgpu::ShaderSource::Wgsl(text.into());
        let module = device
            .create_shader_module(wgpu::ShaderModuleDescriptor { label: Some(entry), source });
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: None,
            entries: &entries,
        });
        let groups = wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&layout)],
            ..Default::default()
        };
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(entry),
            layout: Some(&device.create_pipeline_layout(&groups)),
            module: &module,
            entry_point: Some(entry),
            compilation_options: Default::default(),
            cache: None,
        });
        Pipeline { pipeline, layout }
    })
}
