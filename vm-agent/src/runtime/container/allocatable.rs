//! How much memory and how many process ids an instance can give its pod.

use std::fs;

/// What the agent and the instance's services may still need, and the page cache that keeps their code in memory.
const MEMORY_RESERVE: u64 = 96 << 20;
/// The instance's own processes and the kernel's threads get a tenth of all ids, and at least these.
const LEAST_PID_RESERVE: u64 = 512;

/// `used` is what the pod holds that the kernel cannot take back.
pub(super) fn memory_bytes(used: u64) -> Option<u64> {
    memory_of(&fs::read_to_string("/proc/meminfo").ok()?, used)
}

fn memory_of(meminfo: &str, used: u64) -> Option<u64> {
    let bytes = |name: &str| {
        let kibibytes = meminfo.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next())?;
        Some(kibibytes.parse::<u64>().ok()? << 10)
    };
    let (total, free) = (bytes("MemTotal:")?, bytes("MemAvailable:")? + used);
    // The kernel's own needs grow with the machine. The smallest keeps half for its pod.
    Some(free - (MEMORY_RESERVE + total / 256).min(free / 2))
}

pub(super) fn pids() -> Option<u64> {
    let read = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse::<u64>().ok();
    let all = read("pid_max")?.min(read("threads-max")?);
    Some(all - (all / 10).max(LEAST_PID_RESERVE).min(all / 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_gets_what_is_available_and_what_it_holds_less_a_reserve() {
        let meminfo =
            |available: u64| format!("MemTotal:  1048576 kB\nMemFree: 1 kB\nMemAvailable:   {} kB\n", available << 10);
        assert_eq!(memory_of(&meminfo(800), 0), Some(700 << 20));
        assert_eq!(memory_of(&meminfo(300), 500 << 20), Some(700 << 20));
        assert_eq!(memory_of(&meminfo(120), 0), Some(60 << 20));
        assert_eq!(memory_of("MemTotal: 5 kB\n", 0), None);
    }
}
