//! The agent inside a sandbox: its PID 1, and under the name `sudo` a client of that PID 1.
//!
//! Its runtime must wait with `poll`, which leaves no state in the kernel. A gVisor checkpoint
//! damages an `epoll` instance: the copy may never report a descriptor again, or report one that was
//! closed, whose token tokio would follow into freed memory. So nothing here uses `AsyncFd`, which
//! works only with `epoll`; tokio's pipes serve for any descriptor.
#![expect(unexpected_cfgs, reason = "mio's flag is not declared to cargo")]

#[cfg(all(target_feature = "crt-static", not(mio_unsupported_force_poll_poll)))]
compile_error!("build the guest agent with --cfg=mio_unsupported_force_poll_poll in RUSTFLAGS");

mod accounts;
mod agent;
mod archive;
mod call;
mod claim;
mod failure;
mod files;
mod init;
mod ports;
mod process;
mod ready;
mod server;
mod signals;
mod socket;
mod sudo;
mod sys;
mod trust;
mod usage;
mod volumes;

use std::convert::Infallible;
use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use crate::agent::{Agent, Platform};
use crate::failure::{Context, Result};

fn main() -> ExitCode {
    let mut args = env::args_os();
    let program = args.next().unwrap_or_default();
    let args: Vec<OsString> = args.collect();
    if Path::new(&program).ends_with("sudo") {
        return sudo::client::run(args);
    }
    // Anywhere else, init would rearrange the mounts of a real machine.
    let Some(platform) = platform(&args).filter(|_| std::process::id() == 1) else {
        eprintln!("berth-guest-agent runs as PID 1 of a sandbox: init gvisor|firecracker");
        return ExitCode::from(2);
    };
    let Err(failure) = run(platform);
    eprintln!("berth-guest-agent: {failure}");
    ExitCode::FAILURE
}

/// Linux adds the boot arguments that it does not know, so ours may be anywhere.
fn platform(args: &[OsString]) -> Option<Platform> {
    args.windows(2)
        .find_map(|pair| match (pair[0].to_str()?, pair[1].to_str()?) {
            ("init", "gvisor") => Some(Platform::Gvisor),
            ("init", "firecracker") => Some(Platform::Firecracker),
            _ => None,
        })
}

fn run(platform: Platform) -> Result<Infallible> {
    init::prepare(platform)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("start the runtime")?;
    runtime.block_on(async {
        let agent = Arc::new(Agent::new(platform));
        tokio::select! {
            stopped = agent.reaper.run() => stopped,
            stopped = sudo::server::serve(&agent) => stopped,
            stopped = server::serve(&agent) => stopped,
        }
    })
}
