//! Whether this host can restore memory that another saved.

use std::collections::BTreeSet;

use berth_model::Isolation;
use berth_snapshotter::Memory;

pub struct Cpu {
    pub model: String,
    pub features: BTreeSet<String>,
}

impl Cpu {
    /// From the first processor in `/proc/cpuinfo`.
    pub fn parse(cpuinfo: &str) -> Self {
        let field = |name: &str| {
            let fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            let mut values = fields.filter(|(key, _)| key.trim() == name);
            values.next().map_or("", |(_, value)| value.trim())
        };
        Self {
            model: ["vendor_id", "cpu family", "model"].map(field).join(" "),
            features: field("flags").split_whitespace().map(Into::into).collect(),
        }
    }

    pub fn misfit(&self, memory: &Memory) -> Option<String> {
        // gVisor hands the guest the host's features, while a VM also sees the model.
        if memory.isolation == Isolation::Firecracker && memory.cpu_model != self.model {
            return Some(format!("it needs a CPU of the model {}", memory.cpu_model));
        }
        let missing = memory.cpu_features.difference(&self.features).next()?;
        Some(format!("it needs the CPU feature {missing}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpu(model: u32, flags: &str) -> Cpu {
        Cpu::parse(&format!(
            "vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: {model}\n\
             model name\t: EPYC\nflags\t\t: {flags}\n"
        ))
    }

    #[test]
    fn memory_needs_every_feature_and_in_a_vm_the_model_too() {
        let source = cpu(1, "sse avx2");
        let mut memory = Memory {
            isolation: Isolation::Gvisor,
            runtime_version: String::new(),
            cpu_model: source.model.clone(),
            cpu_features: source.features.clone(),
            resources: Default::default(),
            guest_key: Vec::new(),
            files: Default::default(),
            volumes: Vec::new(),
        };
        let newer = cpu(17, "sse avx2 avx512f");
        assert_eq!(newer.misfit(&memory), None);
        assert_eq!(
            cpu(1, "sse").misfit(&memory).unwrap(),
            "it needs the CPU feature avx2"
        );
        memory.isolation = Isolation::Firecracker;
        assert_eq!(source.misfit(&memory), None);
        assert!(
            newer
                .misfit(&memory)
                .unwrap()
                .ends_with("AuthenticAMD 25 1")
        );
    }
}
