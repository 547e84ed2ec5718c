//! How much memory this process can still take.

use std::{fs, path::Path};

/// The bytes that can be allocated without swapping or waking the OOM killer: the least of what
/// the host has available and what each enclosing cgroup allows. `None` if none of them says.
pub(crate) fn available_memory() -> Option<u64> {
    available_under(Path::new("/"))
}

/// Where a version of cgroups keeps its accounts.
struct Accounts {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The page cache, which counts as usage but is dropped on demand. It excludes shared memory.
    cache: [&'static str; 2],
}

const V1: Accounts = Accounts {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};

const V2: Accounts = Accounts {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

impl Accounts {
    /// `None` for a group without a limit.
    fn headroom(&self, group: &Path) -> Option<u64> {
        let number = |name| read(group, name).trim().parse::<u64>().ok();
        let limit = number(self.limit)?;
        let stat = read(group, "memory.stat");
        let cache = self.cache.iter().filter_map(|key| field(&stat, key));
        let used = cache.fold(number(self.usage).unwrap_or(0), u64::saturating_sub);
        Some(limit.saturating_sub(used))
    }
}

fn available_under(root: &Path) -> Option<u64> {
    let host = field(&read(root, "proc/meminfo"), "MemAvailable:");
    let groups = read(root, "proc/self/cgroup");
    let limits = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let accounts = match controllers {
            "" => V2,
            _ if controllers.split(',').any(|name| name == "memory") => V1,
            _ => return None,
        };
        // The walk ends at the mount itself, which is where a container sees its own group.
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| accounts.headroom(&root.join(accounts.mount).join(group))).min()
    });
    limits.chain(host.map(|kib| kib.saturating_mul(1024))).min()
}

fn read(directory: &Path, name: &str) -> String {
    fs::read_to_string(directory.join(name)).unwrap_or_default()
}

/// The number after `key`, on the line that starts with it.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&word| word == key).and(words.next())?.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: (&str, &str) = ("proc/meminfo", "MemTotal: 90 kB\nMemAvailable:   10 kB\n");

    fn available(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn without_a_cgroup_the_host_decides() {
        assert_eq!(available(&[]), None);
        assert_eq!(available(&[HOST]), Some(10_240));
    }

    #[test]
    fn a_parent_group_limits_and_its_cache_counts_as_free() {
        let files = [
            HOST,
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "1000\n"),
            ("sys/fs/cgroup/job/memory.current", "900\n"),
            ("sys/fs/cgroup/job/memory.stat", "shmem 500\ninactive_file 30\nactive_file 20\n"),
        ];
        assert_eq!(available(&files), Some(150));
    }

    #[test]
    fn a_version_1_container_finds_its_limit_at_the_mount() {
        let files = [
            HOST,
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1200\n"),
        ];
        assert_eq!(available(&files), Some(0));
    }
}
