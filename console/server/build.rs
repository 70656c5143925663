//! Builds the console with Node, in a copy under `OUT_DIR`, so that the source stays untouched.
//!
//! `BERTH_CONSOLE` names a ready-made folder instead, for packagers who build it apart.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const MANIFESTS: [&str; 3] = [".npmrc", "package.json", "package-lock.json"];
const SOURCES: [&str; 4] = ["index.html", "src", "tsconfig.json", "vite.config.ts"];
/// The lock file that `node_modules` was installed from, written once that has succeeded.
const INSTALLED: &str = "node_modules/.installed-lock.json";
const REMEDY: &str = "Building the console needs npm and Node 20.19, 22.12 or later, which \
    infra/setup.sh installs. Or set BERTH_CONSOLE to a folder that `npm run build` has made";

fn main() {
    println!("cargo::rerun-if-env-changed=BERTH_CONSOLE");
    let folder = match env::var_os("BERTH_CONSOLE") {
        Some(folder) => ready_made(folder.into()),
        None => build(),
    };
    match folder {
        Ok(folder) => println!("cargo::rustc-env=CONSOLE_FOLDER={}", folder.display()),
        Err(error) => println!("cargo::error={error}"),
    }
}

fn ready_made(folder: PathBuf) -> Result<PathBuf, Box<dyn Error>> {
    println!("cargo::rerun-if-changed={}", folder.display());
    if !folder.is_absolute() || !folder.join("index.html").is_file() {
        let shown = folder.display();
        return Err(format!(
            "BERTH_CONSOLE must be the absolute path of a built console, and {shown} is not"
        )
        .into());
    }
    Ok(folder)
}

fn build() -> Result<PathBuf, Box<dyn Error>> {
    let work = PathBuf::from(env::var("OUT_DIR")?);
    for input in MANIFESTS.into_iter().chain(SOURCES) {
        println!("cargo::rerun-if-changed={input}");
        replace(Path::new(input), &work.join(input))?;
    }
    let lock = fs::read("package-lock.json")?;
    if fs::read(work.join(INSTALLED)).ok().as_ref() != Some(&lock) {
        let quietly = ["--ignore-scripts", "--no-audit", "--no-fund"];
        npm(&work, &[&["ci", "--omit=dev"], &quietly[..]].concat())?;
        fs::write(work.join(INSTALLED), lock)?;
    }
    npm(&work, &["run", "build"])?;
    Ok(work.join("dist"))
}

fn replace(source: &Path, copy: &Path) -> io::Result<()> {
    if !source.is_dir() {
        // Not `fs::copy`, which would pass a read-only source's mode on.
        return fs::write(copy, fs::read(source)?);
    }
    if copy.exists() {
        fs::remove_dir_all(copy)?;
    }
    fs::create_dir(copy)?;
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        replace(&entry.path(), &copy.join(entry.file_name()))?;
    }
    Ok(())
}

fn npm(folder: &Path, arguments: &[&str]) -> Result<(), String> {
    let status = Command::new("npm")
        .args(arguments)
        .current_dir(folder)
        // Cargo reads our own output as instructions.
        .stdout(io::stderr())
        .status()
        .map_err(|error| format!("cannot run npm: {error}. {REMEDY}"))?;
    match status.success() {
        true => Ok(()),
        false => Err(format!("`npm {}` failed. {REMEDY}", arguments.join(" "))),
    }
}
