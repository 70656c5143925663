//! Compiles every contract under `proto/berth`, with no need for `protoc`.

use std::error::Error;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto/berth");
    let mut config = prost_build::Config::new();
    config.bytes(["."]);
    // Their values must never reach a log.
    config.skip_debug([
        ".berth.host.v1.Secret",
        ".berth.host.v1.ImageSource",
        ".berth.host.v1.MakeImageRequest",
    ]);
    generate(config)
}

#[cfg(feature = "grpc")]
fn generate(config: prost_build::Config) -> Result<(), Box<dyn Error>> {
    let descriptors = protox::compile(contracts(Path::new("proto/berth"))?, ["proto"])?;
    tonic_prost_build::configure().compile_fds_with_config(descriptors, config)?;

    // Reflection shows the public contract alone.
    let public = protox::compile(contracts(Path::new("proto/berth/v1"))?, ["proto"])?;
    let path = Path::new(&std::env::var("OUT_DIR")?).join("berth.v1.bin");
    fs::write(path, prost::Message::encode_to_vec(&public))?;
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
