//! One client, which makes one call at a time on sandboxes of its own, and books each answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use berth_sdk::{Client, Command, Error, Filter, Keep, NewSandbox, Result, Sandbox};
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::book::{Book, Held, Marks};
use super::machines::Lookout;
use super::{Check, POLL_INTERVAL};

const MAX_SANDBOXES: usize = 3;
const MAX_SNAPSHOTS: usize = 2;
const LIFE: Duration = Duration::from_secs(24 * 3600);
const CALL_WAIT: Duration = Duration::from_secs(60);
/// The first snapshot also stores `base`.
const WARM_UP_WAIT: Duration = Duration::from_secs(600);
const LONGEST_REST_MS: u64 = 400;
const OWNER_LABEL: &str = "worker";
const LOST_WITH_HOST: &str = "its lease ran out";
const SHOW_MARKS: &str = "cat mark-* /dev/shm/mark-* 2> /dev/null; true";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Create,
    Command,
    Write,
    Pause,
    PauseFiles,
    Resume,
    Fork,
    Snapshot,
    Restore,
    Kill,
    Tidy,
}

const WEIGHTS: [(Action, usize); 11] = [
    (Action::Create, 2),
    (Action::Command, 6),
    (Action::Write, 6),
    (Action::Pause, 4),
    (Action::PauseFiles, 1),
    (Action::Resume, 1),
    (Action::Fork, 2),
    (Action::Snapshot, 2),
    (Action::Restore, 1),
    (Action::Kill, 2),
    (Action::Tidy, 2),
];

pub struct Worker {
    pub book: Book,
    name: String,
    replicas: Vec<Client>,
    random: StdRng,
    lookout: Arc<Lookout>,
    marks_made: usize,
}

impl Worker {
    pub fn new(name: String, replicas: Vec<Client>, random: StdRng, lookout: Arc<Lookout>) -> Self {
        Self {
            book: Book::default(),
            marks_made: 0,
            name,
            replicas,
            random,
            lookout,
        }
    }

    /// Leaves a snapshot, a running fork, and a sandbox that was written to between two pauses.
    pub async fn warm_up(&mut self) -> anyhow::Result<()> {
        use Action::{Command, Create, Fork, Pause, Resume, Snapshot, Write};
        let give_up = Instant::now() + WARM_UP_WAIT;
        for action in [Create, Command, Snapshot, Fork, Pause, Resume, Write, Pause] {
            loop {
                // After a failure a resume comes first, which does not stand in for the action.
                let next = match self.book.sandboxes.first() {
                    None => Create,
                    Some(held) if held.needs_resume => Resume,
                    Some(_) => action,
                };
                if self.attempt_within(WARM_UP_WAIT, next, 0).await && next == action {
                    break;
                }
                let last = self.book.refused.last();
                let may_pass = last.is_none_or(|(code, _)| code != "invalid_request");
                ensure!(
                    may_pass && Instant::now() < give_up,
                    "{action:?} fails: {last:?}"
                );
                sleep(POLL_INTERVAL).await;
            }
        }
        Ok(())
    }

    pub async fn work(&mut self, done: &CancellationToken) {
        let deck = WEIGHTS
            .map(|(action, weight)| vec![action; weight])
            .concat();
        while !done.is_cancelled() {
            let wish = deck[self.random.random_range(0..deck.len())];
            let index = self
                .random
                .random_range(0..self.book.sandboxes.len().max(1));
            self.attempt(self.feasible(wish, index), index).await;
            let rest = self.random.random_range(0..LONGEST_REST_MS);
            sleep(Duration::from_millis(rest)).await;
        }
    }

    /// Starts every sandbox and snapshot, and looks for its marks. Gives those that do not start.
    pub async fn read_back(&mut self, patience: Duration) -> Vec<String> {
        let (give_up, mut unread) = (Instant::now() + patience, Vec::new());
        for index in (0..self.book.sandboxes.len()).rev() {
            let id = self.book.sandboxes[index].sandbox.id().to_owned();
            while index < self.book.sandboxes.len()
                && self.book.sandboxes[index].sandbox.id() == id
                && !self.attempt(Action::Resume, index).await
            {
                if Instant::now() > give_up {
                    let last = self.book.refused.last();
                    unread.push(format!("sandbox {id} does not run again: {last:?}"));
                    break;
                }
                sleep(POLL_INTERVAL).await;
            }
        }
        for index in 0..self.book.snapshots.len() {
            while !self.attempt(Action::Restore, index).await {
                if Instant::now() > give_up {
                    let (id, last) = (&self.book.snapshots[index].0, self.book.refused.last());
                    unread.push(format!("snapshot {id} does not start: {last:?}"));
                    break;
                }
                sleep(POLL_INTERVAL).await;
            }
        }
        unread
    }

    fn feasible(&self, wish: Action, index: usize) -> Action {
        let Some(held) = self.book.sandboxes.get(index) else {
            return Action::Create;
        };
        match wish {
            Action::Create | Action::Fork if self.book.sandboxes.len() >= MAX_SANDBOXES => {
                Action::Kill
            }
            Action::Restore if self.book.snapshots.is_empty() => Action::Tidy,
            Action::Create | Action::Restore | Action::Kill | Action::Tidy => wish,
            _ if held.needs_resume => Action::Resume,
            _ => wish,
        }
    }

    /// Gives whether it was acknowledged.
    async fn attempt(&mut self, action: Action, index: usize) -> bool {
        self.attempt_within(CALL_WAIT, action, index).await
    }

    async fn attempt_within(&mut self, wait: Duration, action: Action, index: usize) -> bool {
        let outcome = timeout(wait, self.act(action, index)).await;
        let (code, message) = match outcome {
            Ok(Ok(())) => {
                self.book.acknowledged.push(action);
                return true;
            }
            Ok(Err(error)) => (error.code().unwrap_or("cut").to_owned(), error.to_string()),
            Err(_) => ("unanswered".to_owned(), format!("{action:?}")),
        };
        if message.contains("is damaged") {
            self.book.add_finding(Check::Snapshots, message.clone());
        }
        let met_quota = code == "limit_reached";
        self.book.refused.push((code, message));
        if met_quota {
            timeout(CALL_WAIT, self.tidy()).await.ok();
        }
        false
    }

    async fn act(&mut self, action: Action, index: usize) -> Result<()> {
        match action {
            Action::Create => {
                let sandbox = self.create(None).await?;
                self.hold(sandbox, Marks::default());
                Ok(())
            }
            Action::Restore => self.restore(index).await,
            Action::Tidy => self.tidy().await,
            Action::Resume => self.resume(index).await,
            Action::Kill => {
                let sandbox = self.book.sandboxes.remove(index).sandbox;
                self.kill(&sandbox).await
            }
            _ => {
                // Until the answer says otherwise.
                self.book.sandboxes[index].needs_resume = true;
                self.use_running(action, index).await?;
                let held = &mut self.book.sandboxes[index];
                held.needs_resume = held.is_paused;
                Ok(())
            }
        }
    }

    async fn use_running(&mut self, action: Action, index: usize) -> Result<()> {
        self.marks_made += 1;
        let mark = format!("mark-{}-{:06}", self.name, self.marks_made);
        let (in_file, in_memory) = (format!("{mark}.file"), format!("{mark}.memory"));
        let held = &mut self.book.sandboxes[index];
        let (sandbox, marks) = (held.sandbox.clone(), held.marks.clone());
        match action {
            Action::Command => {
                let script =
                    format!("echo {in_file} > {mark} && echo {in_memory} > /dev/shm/{mark}");
                run(&sandbox, &script).await?;
                held.marks.in_files.push(in_file);
                held.marks.in_memory.push(in_memory);
                self.book.expect_row("command.start", &sandbox, &mark);
            }
            Action::Write => {
                sandbox.write(&mark, in_file.clone()).await?;
                held.marks.in_files.push(in_file);
                self.book.expect_row("file.write", &sandbox, &mark);
            }
            Action::Pause => {
                sandbox.pause(Keep::Everything).await?;
                held.is_paused = true;
                self.book.expect_row("sandbox.pause", &sandbox, "");
            }
            Action::PauseFiles => {
                held.marks.may_boot = true;
                sandbox.pause(Keep::FilesOnly).await?;
                (held.is_paused, held.marks.may_boot) = (true, marks.may_boot);
                held.marks.in_memory.clear();
                self.book.expect_row("sandbox.pause", &sandbox, "");
            }
            Action::Fork => {
                for fork in sandbox.fork(1, Some(LIFE)).await? {
                    self.book.expect_row("sandbox.fork", &sandbox, "");
                    let fork = fork?;
                    self.lookout.watch(fork.id());
                    self.book.expect_row("sandbox.create", &fork, "");
                    self.hold(fork, marks.clone());
                }
            }
            _ => {
                let snapshot = sandbox.snapshot(None, Keep::Everything).await?;
                self.book.expect_row("snapshot.create", &sandbox, "");
                self.book.snapshots.push((snapshot.id, marks));
                if self.book.snapshots.len() > MAX_SNAPSHOTS {
                    let (oldest, _) = self.book.snapshots.remove(0);
                    self.replica().remove_snapshot(&oldest).await.ok();
                }
            }
        }
        Ok(())
    }

    async fn create(&mut self, template: Option<String>) -> Result<Sandbox> {
        let new = NewSandbox {
            template,
            timeout_seconds: Some(LIFE.as_secs()),
            metadata: [(OWNER_LABEL.to_owned(), self.name.clone())].into(),
            ..NewSandbox::default()
        };
        let sandbox = self.replica().create(&new).await?;
        self.lookout.watch(sandbox.id());
        self.book.expect_row("sandbox.create", &sandbox, "");
        Ok(sandbox)
    }

    fn hold(&mut self, sandbox: Sandbox, marks: Marks) {
        self.book.sandboxes.push(Held {
            sandbox,
            marks,
            is_paused: false,
            needs_resume: false,
            may_wake: false,
        });
    }

    /// Also moves the sandbox's later calls to any replica.
    async fn resume(&mut self, index: usize) -> Result<()> {
        let replica = self.replica();
        let held = &mut self.book.sandboxes[index];
        held.sandbox = match replica.get(held.sandbox.id()).await {
            Ok(sandbox) => sandbox,
            Err(end) if end.is_not_found() => {
                let held = self.book.sandboxes.remove(index);
                let (reason, may_have_run) = (end.to_string(), !held.is_paused || held.may_wake);
                match may_have_run && reason.contains(LOST_WITH_HOST) {
                    true => self.book.ended.push(reason),
                    false => self.book.add_finding(Check::Snapshots, reason),
                }
                return Err(end);
            }
            Err(error) => return Err(error),
        };
        let might_wake = std::mem::replace(&mut held.may_wake, true);
        held.sandbox.resume(Keep::Everything, Some(LIFE)).await?;
        (held.may_wake, held.needs_resume) = (might_wake, false);
        let (sandbox, marks) = (held.sandbox.clone(), held.marks.clone());
        if std::mem::take(&mut held.is_paused) {
            self.book.expect_row("sandbox.resume", &sandbox, "");
        }
        self.compare(&sandbox, &marks).await
    }

    async fn restore(&mut self, index: usize) -> Result<()> {
        let (id, marks) = self.book.snapshots[index % self.book.snapshots.len()].clone();
        let sandbox = self.create(Some(id)).await?;
        self.compare(&sandbox, &marks).await?;
        self.kill(&sandbox).await
    }

    async fn compare(&mut self, sandbox: &Sandbox, marks: &Marks) -> Result<()> {
        let missing = marks.missing_from(&run(sandbox, SHOW_MARKS).await?);
        if !missing.is_empty() {
            let finding = format!("sandbox {} has lost {missing:?}", sandbox.id());
            self.book.add_finding(Check::Snapshots, finding);
        }
        Ok(())
    }

    async fn kill(&mut self, sandbox: &Sandbox) -> Result<()> {
        sandbox.kill().await?;
        self.book.expect_row("sandbox.kill", sandbox, "");
        Ok(())
    }

    /// Ends what unanswered calls have left, and holds the team to its quota.
    async fn tidy(&mut self) -> Result<()> {
        let replica = self.replica();
        let quota = replica.quota().await?;
        let (used, limit) = (quota.in_use.sandboxes, quota.limits.sandboxes);
        if limit.is_some_and(|limit| used > u64::from(limit)) {
            let finding = format!("{}'s team went past its limit: {quota:?}", self.name);
            self.book.add_finding(Check::Quotas, finding);
        }
        let filter = Filter {
            metadata: [(OWNER_LABEL.to_owned(), self.name.clone())].into(),
            ..Filter::default()
        };
        for listed in replica.list(&filter).await? {
            let mut held = self.book.sandboxes.iter();
            if !held.any(|held| held.sandbox.id() == listed.id()) {
                self.kill(&listed).await?;
            }
        }
        Ok(())
    }

    fn replica(&mut self) -> Client {
        self.replicas[self.random.random_range(0..self.replicas.len())].clone()
    }
}

async fn run(sandbox: &Sandbox, script: &str) -> Result<String> {
    let output = sandbox
        .exec(Command::new("sh").args(["-c", script]))
        .await?;
    match output.status.success() {
        true => Ok(output.stdout),
        false => Err(Error::Unexpected(format!("{script}: {output:?}"))),
    }
}
