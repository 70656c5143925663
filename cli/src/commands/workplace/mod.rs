//! An agent's workplace: `run` gives it a copy of a folder, and `diff` and `apply` bring its work back.

mod agent;
mod agent_file;
mod apply;
mod diff;
mod install;
mod mcp;
mod run;
mod session;

pub use self::agent::Agents;
pub use self::apply::Apply;
pub use self::diff::Diff;
pub use self::install::Installation;
pub use self::run::Run;
pub use self::session::Attach;

/// The labels of a sandbox that `run` made.
const AGENT_LABEL: &str = "berth.agent";
const FOLDER_LABEL: &str = "berth.folder";
const COMMIT_LABEL: &str = "berth.commit";

/// What a person calls the sandbox.
fn name_of(sandbox: &berth_sdk::Sandbox) -> &str {
    sandbox.info().name.as_deref().unwrap_or(sandbox.id())
}

fn branch_of(sandbox: &berth_sdk::Sandbox) -> String {
    // A sandbox's name may have dots where git allows none.
    format!("berth/{}", name_of(sandbox).replace('.', "-"))
}

/// Such as `1 file` and `2 files`.
fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
