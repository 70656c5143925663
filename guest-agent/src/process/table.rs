//! The processes that the host has started, by PID and by tag.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use berth_proto::guest::{Command, ErrorCode, Selector, selector::By};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::Sender;
use tokio::sync::watch;

use super::family::Family;
use super::fanout::Fanout;
use super::streams::Terminal;
use crate::agent::lock;
use crate::failure::{Context, Failure, Result};

const MAX_RUNNING: usize = 1024;
const MAX_TAG_BYTES: usize = 1024;
/// How long, and for how many processes, `exit` is kept for a late Attach.
const EXIT_KEPT: Duration = Duration::from_secs(30);
const MAX_EXITS_KEPT: usize = 1024;

pub struct Process {
    pub family: Family,
    pub tag: String,
    pub command: Command,
    pub terminal: Option<Terminal>,
    /// Its lock keeps the bytes of two writers apart.
    pub input: tokio::sync::Mutex<Option<Sender>>,
    pub output: Arc<Fanout>,
    pub has_ended: watch::Sender<bool>,
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.family.leader.as_raw().unsigned_abs()
    }

    pub async fn ended(&self) {
        let _ = self.has_ended.subscribe().wait_for(|ended| *ended).await;
    }

    pub async fn write(&self, bytes: &[u8]) -> Result<()> {
        let pid = self.pid();
        let mut input = self.input.lock().await;
        let Some(input) = input.as_mut() else {
            let message = format!("process {pid} has no open input; start it with stdin enabled");
            return Err(Failure::invalid(message));
        };
        tokio::select! {
            biased;
            written = input.write_all(bytes) => written.context(format!("write to process {pid}")),
            () = self.ended() => Err(not_found(&By::Pid(pid))),
        }
    }

    pub async fn close_input(&self) {
        self.input.lock().await.take();
    }
}

struct Ended {
    pid: u32,
    tag: String,
    at: Instant,
    output: Arc<Fanout>,
}

#[derive(Default)]
pub struct Table {
    running: Mutex<BTreeMap<u32, Arc<Process>>>,
    /// Oldest first. Nothing sweeps it, since an idle agent must not wake.
    ended: Mutex<VecDeque<Ended>>,
}

impl Table {
    pub(super) fn check_room(&self, tag: &str) -> Result<()> {
        if tag.len() > MAX_TAG_BYTES {
            return Err(Failure::invalid(format!(
                "a tag has at most {MAX_TAG_BYTES} bytes"
            )));
        }
        if lock(&self.running).len() >= MAX_RUNNING {
            let message = format!("the sandbox is already running {MAX_RUNNING} commands");
            return Err(Failure::exhausted(message));
        }
        Ok(())
    }

    pub(super) fn insert(&self, process: Arc<Process>) {
        lock(&self.running).insert(process.pid(), process);
    }

    pub(super) fn retire(&self, process: &Process) {
        lock(&self.running).remove(&process.pid());
        let mut ended = lock(&self.ended);
        while ended.len() >= MAX_EXITS_KEPT
            || ended
                .front()
                .is_some_and(|oldest| oldest.at.elapsed() > EXIT_KEPT)
        {
            ended.pop_front();
        }
        ended.push_back(Ended {
            pid: process.pid(),
            tag: process.tag.clone(),
            at: Instant::now(),
            output: process.output.clone(),
        });
        process.has_ended.send_replace(true);
    }

    pub(super) fn all_running(&self) -> Vec<Arc<Process>> {
        lock(&self.running).values().cloned().collect()
    }

    pub(super) fn running(&self, selector: &Option<Selector>) -> Result<Arc<Process>> {
        let (by, running) = (criterion(selector)?, lock(&self.running));
        let found = running
            .values()
            .rfind(|process| selects(by, process.pid(), &process.tag));
        found.cloned().ok_or_else(|| not_found(by))
    }

    pub(super) fn recently_ended(&self, selector: &Option<Selector>) -> Result<(u32, Arc<Fanout>)> {
        let (by, ended) = (criterion(selector)?, lock(&self.ended));
        let found = ended
            .iter()
            .rfind(|ended| selects(by, ended.pid, &ended.tag));
        found
            .filter(|ended| ended.at.elapsed() <= EXIT_KEPT)
            .map(|ended| (ended.pid, ended.output.clone()))
            .ok_or_else(|| not_found(by))
    }
}

fn criterion(selector: &Option<Selector>) -> Result<&By> {
    let by = selector.as_ref().and_then(|selector| selector.by.as_ref());
    by.ok_or_else(|| Failure::invalid("name the process by its PID or its tag"))
}

fn selects(by: &By, pid: u32, tag: &str) -> bool {
    match by {
        By::Pid(wanted) => *wanted == pid,
        By::Tag(wanted) => !tag.is_empty() && wanted == tag,
    }
}

fn not_found(by: &By) -> Failure {
    let message = match by {
        By::Pid(pid) => format!("process with pid {pid} not found"),
        By::Tag(tag) => format!("process with tag {tag:?} not found"),
    };
    Failure::new(ErrorCode::NotFound, message)
}
