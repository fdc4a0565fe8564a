//! How much memory this process can have.

/// The bytes of memory and swap that the machine has, or fewer if a cgroup allows fewer.
#[cfg(target_os = "linux")]
pub(crate) fn bytes() -> Option<u64> {
    on_linux(|path| std::fs::read_to_string(path).ok())
}

/// The bytes of memory and swap that the machine has.
#[cfg(not(target_os = "linux"))]
pub(crate) fn bytes() -> Option<u64> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    Some(system.total_memory() + system.total_swap()).filter(|&bytes| bytes > 0)
}

#[cfg(target_os = "linux")]
fn on_linux(read: impl Fn(&std::path::Path) -> Option<String>) -> Option<u64> {
    use std::path::Path;
    let [machine, groups] = ["/proc/meminfo", "/proc/self/cgroup"]
        .map(|path| read(Path::new(path)).unwrap_or_default());
    let total = |key: &str| {
        let kibibytes = machine.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"));
        Some(kibibytes?.trim().parse::<u64>().ok()? << 10)
    };
    let of_machine = total("MemTotal:").map(|bytes| bytes + total("SwapTotal:").unwrap_or(0));

    // Each line is `id:controllers:/group`, with no controllers in version 2.
    let of_group = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let limit = |group| read(&Path::new(mount).join(group).join(file))?.trim().parse().ok();
        Path::new(group).ancestors().filter_map(limit).min()
    };
    groups.lines().filter_map(of_group).chain(of_machine).min()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    fn bytes_given(files: &[(&str, &str)]) -> Option<u64> {
        let machine = ("/proc/meminfo", "MemTotal:  8 kB\nMemFree:  1 kB\nSwapTotal:  2 kB\n");
        super::on_linux(|path| {
            let file = files.iter().chain([&machine]).find(|(name, _)| path == *name);
            file.map(|(_, text)| text.to_string())
        })
    }

    #[test]
    fn the_machine_and_every_enclosing_cgroup_set_a_bound() {
        assert_eq!(bytes_given(&[]), Some(10240));
        let second_version = [
            ("/proc/self/cgroup", "0::/pod/app\n"),
            ("/sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("/sys/fs/cgroup/pod/memory.max", "4096\n"),
        ];
        assert_eq!(bytes_given(&second_version), Some(4096));
        assert_eq!(bytes_given(&second_version[..2]), Some(10240));
        // A container sees its own group at the root of the mount.
        let first_version = [
            ("/proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/1\n0::/\n"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "2048\n"),
        ];
        assert_eq!(bytes_given(&first_version), Some(2048));
    }
}
