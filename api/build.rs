//! Compiles E2B's process and filesystem contracts, with no need for `protoc`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

const FOLDER: &str = "../proto/proto/e2b";
const FILES: [&str; 2] = ["process.proto", "filesystem.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={FOLDER}");
    let mut compiler = protox::Compiler::new([FOLDER])?;
    compiler.include_imports(true).open_files(FILES)?;
    let descriptors = PathBuf::from(env::var("OUT_DIR")?).join("e2b.descriptors");
    fs::write(&descriptors, compiler.encode_file_descriptor_set())?;

    let mut messages = connectrpc_build::CodeGenConfig::default();
    messages.generate_json = true;
    messages.preserve_unknown_fields = false;
    connectrpc_build::Config::new()
        .buffa_config(messages)
        .descriptor_set(descriptors)
        .files(&FILES)
        .emit_rerun_directives(false)
        .include_file("e2b.rs")
        .compile()?;
    Ok(())
}
