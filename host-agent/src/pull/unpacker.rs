//! The child that reads layers, and the parent's handle on it.
//!
//! Its input is the layers, each after its length, and its output is the image's file. It can open
//! nothing else: no file, no socket and no process.

use std::error::Error;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::process::{ExitCode, Stdio};

use berth_gateway::SystemCalls;
use berth_snapshotter::layers;
use nix::sys::resource::{Resource, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use super::PullError;
use crate::image::MOUNT_POINTS;

const MAX_MEMORY_BYTES: u64 = 2 << 30;
const MAX_COMPLAINT_BYTES: u64 = 1024;
const INPUT_BUFFER_BYTES: usize = 64 << 10;
/// What the first process under gVisor runs, and where it looks for it.
const SHELL: &str = "/bin/sh";
const TOOLS: [&str; 2] = ["cat", "chmod"];
const TOOL_FOLDERS: [&str; 4] = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"];

#[rustfmt::skip]
const SYSTEM_CALLS: &[libc::c_long] = &[
    libc::SYS_lseek, libc::SYS_pread64,
    libc::SYS_read, libc::SYS_write, libc::SYS_pwrite64, libc::SYS_fallocate, libc::SYS_close,
    libc::SYS_brk, libc::SYS_madvise, libc::SYS_mmap, libc::SYS_mremap, libc::SYS_munmap,
    libc::SYS_getrandom, libc::SYS_exit_group,
    // Without these, a crash would repeat for ever in the runtime's handler.
    libc::SYS_rt_sigaction, libc::SYS_rt_sigreturn, libc::SYS_sigaltstack,
];

type Failure = Box<dyn Error>;

/// Dropping it kills the child.
pub struct Unpacker(Child);

impl Unpacker {
    pub fn spawn(image: File, user_id: u32, max_bytes: u64) -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("berth").arg("unpack-image");
        command.args([user_id.to_string(), max_bytes.to_string()]);
        command.env_clear().current_dir("/").process_group(0);
        command
            .stdin(Stdio::piped())
            .stdout(image)
            .stderr(Stdio::piped());
        command.kill_on_drop(true).spawn().map(Self)
    }

    pub async fn begin_layer(&mut self, bytes: u64) -> Result<(), PullError> {
        self.send(&bytes.to_be_bytes()).await
    }

    pub async fn send(&mut self, bytes: &[u8]) -> Result<(), PullError> {
        if let Some(input) = &mut self.0.stdin
            && input.write_all(bytes).await.is_ok()
        {
            return Ok(());
        }
        self.finish().await?;
        Err(PullError::Image("the unpacker stopped early".into()))
    }

    pub async fn finish(&mut self) -> Result<(), PullError> {
        drop(self.0.stdin.take());
        let mut complaint = Vec::new();
        if let Some(errors) = self.0.stderr.take() {
            let mut start = errors.take(MAX_COMPLAINT_BYTES);
            start.read_to_end(&mut complaint).await?;
        }
        let (status, complaint) = (self.0.wait().await?, String::from_utf8_lossy(&complaint));
        match status.code() {
            Some(0) => Ok(()),
            Some(_) => Err(PullError::Image(complaint.trim().into())),
            None => Err(PullError::Image(format!(
                "the unpacker died ({status}); a layer may need too much memory"
            ))),
        }
    }
}

/// The child's `main`. Call it before any thread starts.
pub fn run_unpacker(user_id: u32, max_bytes: u64) -> ExitCode {
    match confine(user_id, max_bytes).and_then(|image| unpack(image, max_bytes)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

/// Gives the image's file.
fn confine(user_id: u32, max_bytes: u64) -> Result<File, Failure> {
    berth_gateway::drop_privileges(user_id, c"berth-unpacker")?;
    setrlimit(Resource::RLIMIT_DATA, MAX_MEMORY_BYTES, MAX_MEMORY_BYTES)?;
    setrlimit(Resource::RLIMIT_FSIZE, max_bytes, max_bytes)?;
    let image = io::stdout().as_fd().try_clone_to_owned()?;
    SystemCalls::only(SYSTEM_CALLS).enforce()?;
    Ok(image.into())
}

fn unpack(image: File, max_bytes: u64) -> Result<(), Failure> {
    let mut input = BufReader::with_capacity(INPUT_BUFFER_BYTES, io::stdin().lock());
    let (mut unpacker, mut number) = (layers::Unpacker::new(image, max_bytes)?, 0);
    while !input.fill_buf()?.is_empty() {
        let mut length = [0; size_of::<u64>()];
        input.read_exact(&mut length)?;
        number += 1;
        let mut layer = input.by_ref().take(u64::from_be_bytes(length));
        let added = unpacker.add_layer(&mut layer);
        added.map_err(|error| format!("layer {number}: {error}"))?;
        io::copy(&mut layer, &mut io::sink())?;
    }
    let has_tool = |tool: &str| {
        let mut paths = TOOL_FOLDERS.iter().map(|folder| format!("{folder}/{tool}"));
        paths.any(|path| unpacker.has_program(&path))
    };
    let shell = (!unpacker.has_program(SHELL)).then_some(SHELL);
    if let Some(missing) = shell.or(TOOLS.into_iter().find(|tool| !has_tool(tool))) {
        let advice = "use a variant of it that has a shell and the basic tools";
        return Err(format!("it has no {missing}, which a sandbox needs; {advice}").into());
    }
    Ok(unpacker.finish(&MOUNT_POINTS)?)
}
