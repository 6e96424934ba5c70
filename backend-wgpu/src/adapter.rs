//! The adapters on this machine, and the one that a user means.

use std::sync::LazyLock;

use isobit_core::{Error, ErrorKind, Result};
use wgpu::{Adapter, AdapterInfo, DeviceType};

/// Every adapter, likeliest to be fast first.
pub(crate) fn all() -> &'static [Adapter] {
    static ADAPTERS: LazyLock<Vec<Adapter>> = LazyLock::new(|| {
        // The default flags load validation layers in debug builds.
        let flags = wgpu::InstanceFlags::empty();
        let descriptor = wgpu::InstanceDescriptor {
            flags,
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        };
        let descriptor = descriptor.with_env();
        let backends = descriptor.backends;
        let mut adapters =
            pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(backends));
        adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
            DeviceType::DiscreteGpu => 0,
            DeviceType::IntegratedGpu => 1,
            DeviceType::VirtualGpu | DeviceType::Other => 2,
            DeviceType::Cpu => 3,
        });
        adapters
    });
    &ADAPTERS
}

/// The adapter with this index, or the first whose description holds this text in any case.
pub(crate) fn choose(wanted: Option<&str>) -> Result<&'static Adapter> {
    let unavailable = |message: String| Error::new(ErrorKind::Unavailable, message);
    let Some(first) = all().first() else {
        return Err(unavailable(
            "no Vulkan, Metal or DX12 adapter was found; install a GPU driver, or Mesa's lavapipe"
                .into(),
        ));
    };
    let Some(wanted) = wanted else { return Ok(first) };
    let names: Vec<_> = all().iter().map(|adapter| describe(&adapter.get_info())).collect();
    let by_name =
        || names.iter().position(|name| name.to_lowercase().contains(&wanted.to_lowercase()));
    wanted.parse().ok().or_else(by_name).and_then(|index| all().get(index)).ok_or_else(|| {
        let listed: Vec<_> =
            names.iter().enumerate().map(|(index, name)| format!("{index}: {name}")).collect();
        unavailable(format!("there is no adapter `{wanted}`; there are {}", listed.join("; ")))
    })
}

pub(crate) fn describe(info: &AdapterInfo) -> String {
    let software = if info.device_type == DeviceType::Cpu { "software" } else { "" };
    let api = format!("{:?}", info.backend);
    let parts = [&info.name, &info.driver_info, &api, software];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ")
}
