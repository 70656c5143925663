//! Builds the static guest agent that the host agent embeds.
//!
//! `BERTH_GUEST_AGENT` names a ready-made one instead, for packagers who build it apart.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Static, and waiting with `poll`, for the reason given in the agent's `main.rs`.
const GUEST_FLAGS: [&str; 2] = [
    "-Ctarget-feature=+crt-static",
    "--cfg=mio_unsupported_force_poll_poll",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed=BERTH_GUEST_AGENT");
    let agent = match env::var_os("BERTH_GUEST_AGENT") {
        Some(path) => PathBuf::from(path),
        None => build()?,
    };
    println!("cargo::rustc-env=GUEST_AGENT_PATH={}", agent.display());
    Ok(())
}

fn build() -> Result<PathBuf, Box<dyn Error>> {
    for input in ["guest-agent", "proto", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed=../{input}");
    }
    let target = env::var("TARGET")?;
    let target_dir = nested_target_dir(Path::new(&env::var("OUT_DIR")?));
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--locked", "--package", "berth-guest-agent"])
        .args(["--profile", "guest", "--target", &target, "--target-dir"])
        .arg(&target_dir)
        // The outer build's flags and linter must not shape what runs in guests.
        .env("CARGO_ENCODED_RUSTFLAGS", GUEST_FLAGS.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err(format!("building the guest agent failed: {status}").into());
    }
    Ok(target_dir.join(target).join("guest/berth-guest-agent"))
}

/// A folder of its own, since the outer build holds the lock on its one. Checks, tests and release
/// builds share it where `out_dir` is the usual `TARGET/PROFILE/build/CRATE/out`.
fn nested_target_dir(out_dir: &Path) -> PathBuf {
    let builds = out_dir
        .ancestors()
        .nth(2)
        .filter(|dir| dir.ends_with("build"));
    let shared = builds.and_then(|dir| dir.ancestors().nth(2));
    shared.unwrap_or(out_dir).join("guest-agent")
}
