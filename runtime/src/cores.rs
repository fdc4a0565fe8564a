//! How many cores this process may use.

/// The physical cores that its affinity mask allows, up to its cgroup's quota. The threads of a
/// core share its vector units, so a second one adds little but contention.
pub fn available_threads() -> usize {
    let logical = std::thread::available_parallelism().map_or(1, usize::from);
    physical().map_or(logical, |cores| cores.clamp(1, logical))
}

#[cfg(target_os = "linux")]
fn physical() -> Option<usize> {
    on_linux(|path| std::fs::read_to_string(path).ok())
}

#[cfg(not(target_os = "linux"))]
fn physical() -> Option<usize> {
    sysinfo::System::physical_core_count()
}

#[cfg(target_os = "linux")]
fn on_linux(read: impl Fn(&str) -> Option<String>) -> Option<usize> {
    let status = read("/proc/thread-self/status")?;
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    let mut cores = rustc_hash::FxHashSet::default();
    for range in allowed.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        for cpu in first.parse::<u32>().ok()?..=last.parse().ok()? {
            // A CPU that is offline has no topology.
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            cores.extend(read(&path));
        }
    }
    Some(cores.len()).filter(|&count| count > 0)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    /// On four cores, of which number `n` has the CPUs `n` and `n + 4`.
    fn cores_given(allowed: &str) -> Option<usize> {
        super::on_linux(|path| match path.strip_prefix("/sys/devices/system/cpu/cpu") {
            None => Some(format!("Name:\ttest\nCpus_allowed_list:\t{allowed}\n")),
            Some(rest) => {
                let cpu: usize = rest.split('/').next()?.parse().ok().filter(|&cpu| cpu < 8)?;
                Some(format!("{},{}\n", cpu % 4, cpu % 4 + 4))
            }
        })
    }

    #[test]
    fn the_threads_of_a_core_count_once() {
        let counts = ["0-7", "0-63", "1,5", "0-1,6", "9"].map(cores_given);
        assert_eq!(counts, [Some(4), Some(4), Some(1), Some(3), None]);
    }
}
