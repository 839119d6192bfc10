//! What this process has to work with: cores and memory.

use serde::Serialize;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

#[derive(Serialize)]
pub struct Hardware {
    pub cpu: String,
    pub threads: usize,
    /// The machine's memory, or the container's limit if that is lower.
    pub memory_bytes: u64,
}

impl Hardware {
    pub fn detect() -> Self {
        let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
        let mut system = System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::nothing().with_ram()));
        let pid = sysinfo::Pid::from_u32(std::process::id());
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
        let limits = [system.cgroup_limits(), system.process(pid).and_then(|process| process.cgroup_limits())];
        Self {
            cpu: system.cpus().first().map_or(std::env::consts::ARCH, |cpu| cpu.brand()).trim().to_owned(),
            threads: rayon::current_num_threads(),
            memory_bytes: limits
                .into_iter()
                .flatten()
                .fold(system.total_memory(), |least, l| least.min(l.total_memory)),
        }
    }
}

/// Makes the calling thread a worker, so that a kernel starts without waking anyone.
pub fn start_threads() -> anyhow::Result<()> {
    Ok(rayon::ThreadPoolBuilder::new().use_current_thread().build_global()?)
}

/// The most memory that this process has had resident.
pub fn peak_memory_bytes() -> Option<u64> {
    // `getrusage` would also count the process that this one was forked from.
    status_bytes("self", "VmHWM:")
}

pub fn address_space_bytes(process: u32) -> Option<u64> {
    status_bytes(&process.to_string(), "VmSize:")
}

pub fn resident_bytes_of(process: i32) -> Option<u64> {
    status_bytes(&process.to_string(), "VmRSS:")
}

fn status_bytes(process: &str, label: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix(label))?.trim().strip_suffix(" kB")?;
    Some(kib.parse::<u64>().ok()? * 1024)
}
