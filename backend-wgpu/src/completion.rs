//! The proof that a submission ran to its end.
//!
//! wgpu on Metal never reads a command buffer's status, so work that the system aborted looks finished. A submission is
//! up to three command buffers, any of which may be lost alone. Each therefore ends by passing on the submission's
//! number:
//!
//! | Command buffer | Its last command |
//! |---|---|
//! | The queued writes | Writes the number to word 0 |
//! | The compute pass, if there is one | Copies word 0 to word 1, by a dispatch |
//! | The copies to the host | Copies both words, which the host compares with the number |

use wgpu::BufferUsages;

const SHADER: &str = "\
@group(0) @binding(0) var<storage, read_write> words: array<u32, 2>;
@compute @workgroup_size(1) fn main() { words[1] = words[0]; }
";
const BYTES: u64 = 8;

pub(crate) struct Completion {
    words: wgpu::Buffer,
    /// The host's copy of the words.
    pub(crate) staging: wgpu::Buffer,
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
}

impl Completion {
    pub(crate) fn new(device: &wgpu::Device) -> Self {
        let label = Some("completion");
        let buffer = |usage| {
            let usage = usage | BufferUsages::COPY_DST;
            let mapped_at_creation = false;
            device.create_buffer(&wgpu::BufferDescriptor {
                label,
                size: BYTES,
                usage,
                mapped_at_creation,
            })
        };
        let words = buffer(BufferUsages::STORAGE | BufferUsages::COPY_SRC);
        let source = wgpu::ShaderSource::Wgsl(SHADER.into());
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: None,
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: words.as_entire_binding() }],
        });
        Self { words, staging: buffer(BufferUsages::MAP_READ), pipeline, bindings }
    }

    pub(crate) fn end_writes(&self, queue: &wgpu::Queue, number: u32) {
        queue.write_buffer(&self.words, 0, &number.to_le_bytes());
    }

    pub(crate) fn end_pass(&self, pass: &mut wgpu::ComputePass<'_>) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    pub(crate) fn end_copies(&self, encoder: &mut wgpu::CommandEncoder) {
        encoder.copy_buffer_to_buffer(&self.words, 0, &self.staging, 0, BYTES);
    }

    /// Whether the number came all the way. [`Self::staging`] must be mapped, and is unmapped.
    pub(crate) fn has_arrived(&self, number: u32, has_pass: bool) -> bool {
        let expected = number.to_le_bytes();
        let has_arrived = self
            .staging
            .get_mapped_range(..)
            .is_ok_and(|words| words[..4] == expected && (!has_pass || words[4..] == expected));
        self.staging.unmap();
        has_arrived
    }
}
