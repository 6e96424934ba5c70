//! What `torchrun` tells each process that it starts, in the environment.

use crate::DeviceOptions;

fn number(variable: &str) -> Option<usize> {
    std::env::var(variable).ok()?.parse().ok()
}

/// Whether this process was started as one of several workers.
pub fn is_one_of_several() -> bool {
    number("WORLD_SIZE").is_some_and(|count| count > 1) && number("RANK").is_some()
}

/// Among several workers on one machine, each has its share of the cores or its own GPU, unless `options` say otherwise.
pub fn share_machine(backend: &str, options: DeviceOptions) -> DeviceOptions {
    let (Some(rank), Some(count @ 2..)) = (number("LOCAL_RANK"), number("LOCAL_WORLD_SIZE")) else {
        return options;
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    match backend {
        "cpu" if options.get("threads").is_none() => {
            options.with("threads", (cores / count).max(1))
        }
        "cuda" if options.get("device").is_none() => options.with("device", rank),
        _ => options,
    }
}
