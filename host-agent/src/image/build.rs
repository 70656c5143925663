//! Runs the programs that make an image: a recipe's script, then `mkfs.erofs`.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::timeout;
use url::Url;

use super::progress::{Display, Step};
use super::recipe::Recipe;
use super::{ImageError, at};
use crate::driver::process;

const BUILD_LIMIT: Duration = Duration::from_secs(3600);
const ERRORS_QUOTED: usize = 4;
const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
/// The only variables that a build sees. None of them is written into the image.
const PROXY_VARIABLES: [&str; 3] = ["http_proxy", "https_proxy", "no_proxy"];
/// A read-only root cannot be given these later.
pub const MOUNT_POINTS: [&str; 5] = [".berth", "dev", "proc", "sys", "tmp"];

pub struct Tree {
    pub root: PathBuf,
    pub registries: Vec<String>,
}

/// Finds a missing tool before minutes are spent, not after.
pub fn check_tools() -> Result<(), ImageError> {
    require("mmdebstrap", "mmdebstrap")?;
    require("mkfs.erofs", "erofs-utils")?;
    require(DEBIAN_KEYRING, "debian-archive-keyring")
}

/// `what` is a program's name or an absolute path.
fn require(what: &'static str, package: &'static str) -> Result<(), ImageError> {
    let mut folders = std::env::split_paths(SEARCH_PATH);
    if folders.any(|folder| folder.join(what).exists()) {
        return Ok(());
    }
    Err(ImageError::Missing { what, package })
}

pub fn tool(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", SEARCH_PATH);
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

pub async fn output_of(mut command: Command, action: &'static str) -> Result<String, ImageError> {
    let message = match timeout(BUILD_LIMIT, command.output()).await {
        Ok(Ok(output)) if output.status.success() => {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        Ok(Ok(output)) => {
            let words = String::from_utf8_lossy(&output.stderr);
            format!("{}: {}", output.status, words.trim())
        }
        Ok(Err(error)) => format!("{}: {error}", command.as_std().get_program().display()),
        Err(_) => too_slow(),
    };
    Err(ImageError::Failed { action, message })
}

pub async fn bootstrap(
    recipe: &Recipe,
    scratch: &Path,
    log: &Path,
    lock: &File,
    display: &Display,
) -> Result<Tree, ImageError> {
    recipe.write_into(scratch).map_err(at(scratch))?;
    let log_file = File::create(log).map_err(at(log))?;

    // In namespaces of its own, a cancelled build leaves no mount and no process behind.
    let mut command = tool("unshare");
    command.args(["--mount-proc", "--pid", "--kill-child"]);
    command.args(["sh", "-c", r#"exec sh build.sh "$@" 2>&1"#, "sh"]);
    command.args(&recipe.apt_sources).current_dir(scratch);
    for name in PROXY_VARIABLES {
        let value = std::env::var_os(name).or_else(|| std::env::var_os(name.to_uppercase()));
        command.envs(value.map(|value| (name, value)));
    }
    // If we are killed, the build keeps the lock until it has stopped writing to its folder.
    command.stdin(lock.try_clone().map_err(at(scratch))?);
    command.stderr(log_file.try_clone().map_err(at(log))?);
    let child = command.stdout(Stdio::piped()).spawn();
    let child = child.map_err(at(Path::new("unshare")))?;

    let cause = match timeout(BUILD_LIMIT, follow(child, log_file, display)).await {
        Ok(Ok((status, _))) if status.success() => {
            let list = scratch.join("registries.txt");
            let registries = hosts_of(&fs::read_to_string(&list).map_err(at(&list))?);
            let root = scratch.join("root");
            return Ok(Tree { root, registries });
        }
        Ok(Ok((status, errors))) if errors.is_empty() => status.to_string(),
        Ok(Ok((_, errors))) => Vec::from(errors).join("; "),
        Ok(Err(error)) => error.to_string(),
        Err(_) => too_slow(),
    };
    Err(ImageError::Failed {
        action: "building the base template",
        message: format!("{cause} (see {})", log.display()),
    })
}

/// Copies the build's output to its log, shows its steps, and keeps its last errors.
async fn follow(
    mut child: Child,
    mut log: File,
    display: &Display,
) -> io::Result<(ExitStatus, VecDeque<String>)> {
    let output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let mut lines = BufReader::new(output).split(b'\n');
    let mut errors = VecDeque::new();
    while let Some(line) = lines.next_segment().await? {
        let line = String::from_utf8_lossy(&line);
        writeln!(log, "{line}")?;
        if let Some(step) = Step::announced_by(&line) {
            display.enter(step);
        } else if let Some(warning) = line.strip_prefix("W: berth: ") {
            display.say(warning);
        } else if let Some(error) = line.strip_prefix("E: ") {
            if errors.len() == ERRORS_QUOTED {
                errors.pop_front();
            }
            errors.push_back(error.to_owned());
        }
    }
    Ok((child.wait().await?, errors))
}

/// Turns a folder into a root image that both drivers can mount, adding the mount points to it.
pub async fn pack(root: &Path, into: &Path) -> Result<(), ImageError> {
    require("mkfs.erofs", "erofs-utils")?;
    for name in MOUNT_POINTS {
        let path = root.join(name);
        match fs::create_dir(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => made.map_err(at(&path))?,
        }
    }
    // gVisor can map only data that starts on a block, and refuses files with extended attributes.
    let mut command = tool("mkfs.erofs");
    command.args(["--quiet", "-Enoinline_data", "-x-1", "--"]);
    command.args([into, root]);
    output_of(command, "packing the image").await.map(drop)
}

/// Removes a tree without waiting. On a disk that trims each freed file, this takes minutes.
pub fn discard(tree: &Path) -> io::Result<()> {
    let mut command = tool("rm");
    command.args(["-rf", "--one-file-system", "--"]).arg(tree);
    command.stdout(Stdio::null()).stderr(Stdio::null());
    process::detach(command.as_std_mut());
    command.kill_on_drop(false).spawn().map(drop)
}

fn too_slow() -> String {
    format!("not done after {} minutes", BUILD_LIMIT.as_secs() / 60)
}

fn hosts_of(urls: &str) -> Vec<String> {
    let host_of = |line: &str| {
        let url = Url::parse(line.trim()).ok()?;
        let host = url.host_str()?;
        Some(match url.port() {
            Some(port) => format!("{host}:{port}"),
            None => host.to_owned(),
        })
    };
    Vec::from_iter(urls.lines().filter_map(host_of).collect::<BTreeSet<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn registries_are_listed_once_each_with_only_unusual_ports() {
        let urls = "http://a.test/debian/\nHTTPS://a.test:443\nhttp://b.test:3141/x\nnoise\n";
        assert_eq!(hosts_of(urls), ["a.test", "b.test:3141"]);
    }

    #[test]
    fn a_missing_tool_names_its_package() {
        let error = require("no-such-tool", "its-package").unwrap_err();
        let expected = "no-such-tool is missing; run: apt-get install its-package";
        assert_eq!(error.to_string(), expected);
    }

    #[tokio::test]
    async fn a_failed_pack_quotes_the_tool() {
        let root = tempfile::tempdir().unwrap();
        let error = pack(root.path(), &root.path().join("missing/image")).await;
        let error = error.unwrap_err().to_string();
        assert!(error.contains("missing/image"), "{error}");
    }
}
