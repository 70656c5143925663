//! Compiles every contract under `proto/berth`, with no need for `protoc`.

use std::error::Error;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto/berth");
    let mut config = prost_build::Config::new();
    config.bytes(["."]);
    // Its values must never reach a log.
    config.skip_debug([".berth.host.v1.Secret"]);
    generate(config)
}

#[cfg(feature = "grpc")]
fn generate(config: prost_build::Config) -> Result<(), Box<dyn Error>> {
    let descriptors = protox::compile(contracts(Path::new("proto/berth"))?, ["proto"])?;
    tonic_prost_build::configure().compile_fds_with_config(descriptors, config)?;
    Ok(())
}

#[cfg(not(feature = "grpc"))]
fn generate(mut config: prost_build::Config) -> Result<(), Box<dyn Error>> {
    let descriptors = protox::compile(contracts(Path::new("proto/berth/guest"))?, ["proto"])?;
    Ok(config.compile_fds(descriptors)?)
}

fn contracts(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(contracts(&path)?);
        } else {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}
