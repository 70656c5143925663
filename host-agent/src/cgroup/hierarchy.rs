//! Where this machine mounts its cgroup controllers.

use std::path::PathBuf;

/// The folder of each controller that Berth uses. Under cgroups v2 they are all the same one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Folders {
    pub version: Version,
    pub cpu: PathBuf,
    pub cpu_accounting: PathBuf,
    pub memory: PathBuf,
    pub pids: PathBuf,
    pub freezer: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1,
    V2,
}

impl Folders {
    /// Reads the text of `/proc/self/mounts`. A machine with both versions has its controllers in
    /// v1, and an empty v2 tree beside them.
    pub fn mounted(mounts: &str) -> Option<Self> {
        let find = |kind: &str, option: &str| {
            mounts.lines().find_map(|line| {
                let mut fields = line.split(' ').skip(1);
                let (path, found, options) = (fields.next()?, fields.next()?, fields.next()?);
                let matches = found == kind && options.split(',').any(|each| each == option);
                matches.then(|| PathBuf::from(path))
            })
        };
        if let Some(memory) = find("cgroup", "memory") {
            return Some(Self {
                version: Version::V1,
                cpu: find("cgroup", "cpu")?,
                cpu_accounting: find("cgroup", "cpuacct")?,
                memory,
                pids: find("cgroup", "pids")?,
                freezer: find("cgroup", "freezer")?,
            });
        }
        let root = find("cgroup2", "rw")?;
        Some(Self {
            version: Version::V2,
            cpu: root.clone(),
            cpu_accounting: root.clone(),
            memory: root.clone(),
            pids: root.clone(),
            freezer: root,
        })
    }

    pub fn child(&self, name: &str) -> Self {
        Self {
            version: self.version,
            cpu: self.cpu.join(name),
            cpu_accounting: self.cpu_accounting.join(name),
            memory: self.memory.join(name),
            pids: self.pids.join(name),
            freezer: self.freezer.join(name),
        }
    }

    /// Each folder once. The one whose members are listed comes first, so that a process which is
    /// in any of them is in that one.
    pub fn distinct(&self) -> Vec<&PathBuf> {
        let mut folders = vec![&self.pids];
        for folder in [&self.freezer, &self.memory, &self.cpu, &self.cpu_accounting] {
            if !folders.contains(&folder) {
                folders.push(folder);
            }
        }
        folders
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HYBRID: &str = "\
cgroup2 /sys/fs/cgroup/unified cgroup2 rw,nosuid 0 0
cgroup /sys/fs/cgroup/cpuset cgroup rw,cpuset 0 0
cgroup /sys/fs/cgroup/cpu,cpuacct cgroup rw,cpu,cpuacct 0 0
cgroup /sys/fs/cgroup/memory cgroup rw,memory 0 0
cgroup /sys/fs/cgroup/freezer cgroup rw,freezer 0 0
cgroup /sys/fs/cgroup/pids cgroup rw,pids 0 0
";

    #[test]
    fn a_hybrid_machine_uses_v1_and_shares_joint_mounts() {
        let folders = Folders::mounted(HYBRID).unwrap();
        assert_eq!(folders.version, Version::V1);
        assert_eq!(folders.cpu, PathBuf::from("/sys/fs/cgroup/cpu,cpuacct"));
        assert_eq!(folders.distinct().len(), 4);
    }

    #[test]
    fn v2_has_one_folder() {
        let folders = Folders::mounted("none /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0").unwrap();
        assert_eq!(folders.version, Version::V2);
        let child = folders.child("a");
        assert_eq!(child.distinct(), [&PathBuf::from("/sys/fs/cgroup/a")]);
    }

    #[test]
    fn a_missing_controller_or_a_read_only_tree_is_unusable() {
        assert_eq!(Folders::mounted(&HYBRID.replace("rw,pids", "rw")), None);
        assert_eq!(Folders::mounted("none /sys/fs/cgroup cgroup2 ro 0 0"), None);
    }
}
