//! The adapters on this machine, and the one that a user means.

use std::sync::LazyLock;

use isobit_core::{Error, ErrorKind, Hardware, Result};
use wgpu::{Adapter, AdapterInfo, DeviceType};

/// Every adapter, likeliest to be fast first. The list is not kept: on DX12 an adapter holds its device, and
/// a lost one must be replaced.
pub(crate) fn all() -> Vec<Adapter> {
    static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
        let defaults = wgpu::InstanceDescriptor::new_without_display_handle();
        // The default flags load validation layers in debug builds.
        let flags = wgpu::InstanceFlags::empty();
        wgpu::Instance::new(wgpu::InstanceDescriptor { flags, ..defaults }.with_env())
    });
    let mut adapters = pollster::block_on(INSTANCE.enumerate_adapters(wgpu::Backends::all()));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    adapters
}

pub(crate) fn choose(wanted: Option<&str>) -> Result<Adapter> {
    let mut adapters = all();
    let names: Vec<_> = adapters.iter().map(|adapter| describe(&adapter.get_info())).collect();
    let index = find(&names, wanted.unwrap_or("0"));
    index
        .map(|index| adapters.swap_remove(index))
        .map_err(|reason| Error::new(ErrorKind::Unavailable, reason))
}

/// A number of one or two digits is an index. Other text, such as `4090`, is looked for in the names.
fn find(names: &[String], wanted: &str) -> Result<usize, String> {
    if names.is_empty() {
        let unset =
            std::env::var("WGPU_BACKEND").map(|api| format!("unset WGPU_BACKEND={api}, or "));
        let unset = unset.unwrap_or_default();
        return Err(format!(
            "no Vulkan, Metal or DX12 adapter was found; {unset}install a GPU driver, or Mesa's lavapipe"
        ));
    }
    let found = match wanted.parse() {
        Ok(index) if wanted.len() <= 2 => (index < names.len()).then_some(index),
        _ => names.iter().position(|name| name.to_lowercase().contains(&wanted.to_lowercase())),
    };
    found.ok_or_else(|| {
        let listed: Vec<_> =
            names.iter().enumerate().map(|(i, name)| format!("{i} is {name}")).collect();
        format!("there is no adapter `{wanted}`; adapter {}", listed.join("; "))
    })
}

pub(crate) fn describe(info: &AdapterInfo) -> String {
    let software = if info.device_type == DeviceType::Cpu { "software" } else { "" };
    let api = format!("{:?}", info.backend);
    // Vulkan gives a driver's name and then its version. DX12 gives the version as the name, and Metal gives neither.
    let driver = format!("{} {}", info.driver, info.driver_info);
    let parts = [&info.name, driver.trim(), &api, software];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ")
}

pub(crate) fn hardware(info: &AdapterInfo) -> Hardware {
    const NVIDIA: u32 = 0x10de;
    match (info.device_type, info.vendor) {
        (DeviceType::Cpu, _) => {
            Hardware::cpu(std::thread::available_parallelism().map_or(1, usize::from))
        }
        (_, NVIDIA) => Hardware::nvidia_gpu(&info.name, &info.device_pci_bus_id),
        (DeviceType::IntegratedGpu, _) => Hardware::IntegratedGpu,
        _ => Hardware::Other,
    }
}

#[test]
fn an_adapter_is_metered_as_the_chip_that_runs_it() {
    let found = |device_type, vendor, address: &str| {
        let (name, device_pci_bus_id) = ("A GPU".into(), address.into());
        hardware(&AdapterInfo {
            name,
            vendor,
            device_pci_bus_id,
            ..AdapterInfo::new(device_type, wgpu::Backend::Vulkan)
        })
    };
    assert!(matches!(found(DeviceType::Cpu, 0x10005, ""), Hardware::Cpu { threads: 1.., .. }));
    assert_eq!(
        found(DeviceType::DiscreteGpu, 0x10de, "0000:01:00.0"),
        Hardware::nvidia_gpu("A GPU", "0000:01:00.0")
    );
    assert!(matches!(
        found(DeviceType::DiscreteGpu, 0x10de, ""),
        Hardware::NvidiaGpu { pci_address: None, .. }
    ));
    assert_eq!(found(DeviceType::IntegratedGpu, 0x8086, "0000:00:02.0"), Hardware::IntegratedGpu);
    assert_eq!(found(DeviceType::DiscreteGpu, 0x1002, "0000:03:00.0"), Hardware::Other);
}

#[test]
fn a_description_has_the_drivers_name_and_version() {
    let described = |backend, driver: &str, driver_info: &str| {
        describe(&AdapterInfo {
            name: "A GPU".into(),
            driver: driver.into(),
            driver_info: driver_info.into(),
            ..AdapterInfo::new(DeviceType::DiscreteGpu, backend)
        })
    };
    assert_eq!(described(wgpu::Backend::Vulkan, "radv", "Mesa 26"), "A GPU, radv Mesa 26, Vulkan");
    assert_eq!(described(wgpu::Backend::Dx12, "32.0.15.6094", ""), "A GPU, 32.0.15.6094, Dx12");
    assert_eq!(described(wgpu::Backend::Metal, "", ""), "A GPU, Metal");
}

#[test]
fn a_number_is_an_index_or_part_of_a_name() {
    let names = ["GeForce RTX 4090", "Radeon RX 7900"].map(String::from);
    let found =
        ["1", "4090", "7900", "radeon", "9", "3060"].map(|wanted| find(&names, wanted).ok());
    assert_eq!(found, [Some(1), Some(0), Some(1), Some(1), None, None]);
}
