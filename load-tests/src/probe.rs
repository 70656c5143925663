//! The commands that are timed, and what is kept of a run.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::report::Target;

pub struct Probe {
    pub label: &'static str,
    pub program: &'static str,
    pub args: &'static [&'static str],
    pub stdout: &'static str,
    /// Targets are set for one command, and the other is shown beside it.
    pub has_targets: bool,
}

/// What E2B's SDKs make of `commands.run("echo hi")`.
pub const LOGIN_SHELL: Probe = Probe {
    label: "bash -l -c 'echo hi'",
    program: "/bin/bash",
    args: &["-l", "-c", "echo hi"],
    stdout: "hi\n",
    has_targets: true,
};

/// It hides less of the server's own cost.
const NOTHING: Probe = Probe {
    label: "/bin/true",
    program: "/bin/true",
    args: &[],
    stdout: "",
    has_targets: false,
};

pub const PROBES: [Probe; 2] = [LOGIN_SHELL, NOTHING];

/// A command that succeeded.
pub struct Ran {
    pub stdout: String,
    /// Its end, if it printed nothing.
    pub first_output: Instant,
    pub ended: Instant,
}

impl Probe {
    pub fn check(&self, ran: Ran) -> Result<Ran> {
        let printed = &ran.stdout;
        ensure!(printed == self.stdout, "{} printed {printed:?}", self.label);
        Ok(ran)
    }

    pub fn name(&self, figure: &str) -> String {
        format!("{}: {figure}", self.label)
    }

    pub fn at_most(&self, ratio: f64) -> Option<Target> {
        self.has_targets.then_some(Target::AtMost(ratio))
    }
}
