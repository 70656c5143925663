//! A sandbox that a build works in, and the calls that it makes there.

use std::path::{Path, PathBuf};

use berth_model::template::{Defaults, Job};
use berth_model::{Caller, EndCause, Pairs, Sandbox, SandboxFilter, SnapshotId, TeamId};
use berth_proto::guest::frame::Body;
use berth_proto::guest::request::Call;
use berth_proto::guest::{
    self, Command, Entry, ErrorCode, Exit, FileKind, Frame, MakeDir, OutputStream, Request, Start,
    Stat, WriteArchive,
};
use berth_proto::host::MemoryUse;
use berth_proto::wire::CHUNK_BYTES;
use futures::StreamExt;
use tokio_util::io::ReaderStream;

use super::archive::{self, Entries};
use super::copy::{self, Selection};
use super::log::Log;
use super::{Build, BuildId, MAX_BUILD_TIME};
use crate::access::longest_life;
use crate::lifecycle::ending;
use crate::snapshots::Capture;
use crate::templates::Template;
use crate::{Error, ErrorKind, GuestCall, GuestFrames, NewSandbox, Route, Scheduler};

/// The metadata by which a build's sandboxes are found, also after a crash.
pub(crate) const BUILD_LABEL: &str = "berth.build";
/// A build has one sandbox at a time, but anyone in the team can set that label.
const MAX_CLOSED_AT_ONCE: u32 = 100;

pub struct Workshop {
    scheduler: Scheduler,
    actor: String,
    sandbox: Sandbox,
    route: Route,
}

/// The guest's answer to a call that does one thing.
type Answer = Result<Option<Entry>, guest::Error>;

impl Workshop {
    /// Boots on the files of `snapshot`, or else of `base`. No process of an earlier build is there.
    pub async fn open(
        scheduler: &Scheduler,
        caller: &Caller,
        build: &Build,
        snapshot: Option<SnapshotId>,
        defaults: Defaults,
    ) -> Result<Self, Error> {
        let longest = longest_life(&scheduler.team_policy(caller.team).await?);
        let mut request = NewSandbox {
            timeout: Some(longest.map_or(MAX_BUILD_TIME, |longest| longest.min(MAX_BUILD_TIME))),
            metadata: label(build.id),
            ..NewSandbox::default()
        };
        request.settings.ingress.private_ports = true;
        let template = Template {
            id: build.template_id.clone(),
            name: Some(build.name.clone()),
            snapshot,
            // The build runs the start command itself, to have its output.
            defaults: Defaults {
                start: None,
                ..defaults
            },
            memory: match snapshot {
                Some(_) => MemoryUse::Never,
                None => MemoryUse::IfPossible,
            },
        };
        let creator = caller.clone();
        let admit = |scheduler: Scheduler| async move {
            scheduler.admit(&creator, &request, &template).await
        };
        Self::enter(
            scheduler,
            caller,
            scheduler.operation(caller.team, admit).await?,
        )
        .await
    }

    pub async fn enter(
        scheduler: &Scheduler,
        caller: &Caller,
        sandbox: Sandbox,
    ) -> Result<Self, Error> {
        Ok(Self {
            route: scheduler.route(&sandbox.id).await?,
            scheduler: scheduler.clone(),
            actor: caller.actor.clone(),
            sandbox,
        })
    }

    /// It is kept for a while even if nothing holds it.
    pub async fn snapshot(&self, memory: bool) -> Result<SnapshotId, Error> {
        let freeze = false;
        let taken = (self.scheduler).take_snapshot(&self.sandbox, Capture { memory, freeze });
        Ok(taken.await?.id)
    }

    /// Gives how it failed, if it did.
    pub async fn run(&self, job: &Job, log: &Log) -> Result<Option<String>, Error> {
        self.start(job).await?.follow(Some(log)).await
    }

    pub async fn start(&self, job: &Job) -> Result<Running, Error> {
        let (program, args) =
            (job.argv.split_first()).ok_or(Error::invalid("the command is empty"))?;
        let command = Command {
            program: program.clone(),
            args: args.to_vec(),
            env: job.env.clone().into_iter().collect(),
            cwd: job.workdir.clone(),
        };
        let start = Call::Start(Start {
            command: Some(command),
            ..Start::default()
        });
        let mut frames = self.call(&job.user, start).await?.frames;
        match next(&mut frames).await? {
            Body::Error(error) => Err(refusal(error)),
            _ => Ok(Running(frames)),
        }
    }

    /// Fails if the user does not exist.
    pub async fn home(&self, user: &str) -> Result<PathBuf, Error> {
        // A home need not exist, and then what is copied there makes it.
        match self.stat(user, Path::new("~")).await? {
            Ok(entry) => Ok(entry.unwrap_or_default().path.into()),
            Err(error) if error.code() == ErrorCode::NotFound => Ok("~".into()),
            Err(error) => Err(refusal(error)),
        }
    }

    pub async fn has_user(&self, user: &str) -> Result<bool, Error> {
        let answer = self.stat(user, Path::new("/")).await?;
        Ok(!answer.is_err_and(|error| error.code() == ErrorCode::UnknownUser))
    }

    pub async fn make_folder(&self, user: &str, path: &str) -> Result<(), Error> {
        if self.folder(user, Path::new(path)).await?.is_some() {
            return Ok(());
        }
        let path = path.to_owned();
        let mut call = self.call(user, Call::MakeDir(MakeDir { path })).await?;
        answer(&mut call.frames).await?.map(drop).map_err(refusal)
    }

    /// One file takes the destination's name, unless that is a folder or `into_folder` is set.
    pub async fn copy(
        &self,
        owner: &str,
        selection: Selection,
        destination: PathBuf,
        into_folder: bool,
    ) -> Result<(), Error> {
        let renames = selection.is_one_file() && !into_folder;
        let mut entries = selection.entries;
        if renames
            && self.folder(owner, &destination).await?.is_none()
            && let (Some(folder), Some(name)) = (destination.parent(), destination.file_name())
        {
            let renamed = entries.into_values().map(|entry| (name.into(), entry));
            return self.unpack(owner, folder, renamed.collect()).await;
        }
        // Unpacking would replace a link to a folder, such as /bin, so what goes there goes apart.
        let folders = entries.iter().filter(|(_, entry)| entry.is_directory());
        let folders: Vec<PathBuf> = folders.map(|(name, _)| name.clone()).collect();
        let (mut links, mut absent) = (Vec::new(), None::<PathBuf>);
        for name in folders {
            if absent.as_ref().is_some_and(|above| name.starts_with(above)) {
                continue;
            }
            match self.folder(owner, &destination.join(&name)).await? {
                Some(entry) if entry.symlink_target.is_some() => links.push(name),
                Some(_) => {}
                None => absent = Some(name),
            }
        }
        for link in links.iter().rev() {
            let held = copy::below(&entries, link);
            entries.retain(|name, _| !name.starts_with(link));
            self.unpack(owner, &destination.join(link), held).await?;
        }
        self.unpack(owner, &destination, entries).await
    }

    async fn unpack(&self, owner: &str, folder: &Path, entries: Entries) -> Result<(), Error> {
        let tar = tokio::task::spawn_blocking(move || archive::write(&entries)).await;
        let tar = tar.map_err(Error::internal)?.map_err(Error::internal)?;
        let path = folder.to_string_lossy().into_owned();
        let call = self.call(owner, Call::WriteArchive(WriteArchive { path }));
        let GuestCall { sender, mut frames } = call.await?;
        let send = async {
            let tar = tokio::fs::File::from_std(tar);
            let mut parts = ReaderStream::with_capacity(tar, CHUNK_BYTES);
            // A send fails only once the call is over, and the answer says why.
            while let Some(part) = parts.next().await {
                let frame = Frame::data(part.map_err(Error::internal)?);
                if sender.send(frame).await.is_err() {
                    break;
                }
            }
            sender.send(Frame::end()).await.ok();
            std::future::pending::<Result<(), Error>>().await
        };
        tokio::select! {
            failed = send => failed,
            answer = answer(&mut frames) => answer?.map(drop).map_err(refusal),
        }
    }

    async fn folder(&self, user: &str, path: &Path) -> Result<Option<Entry>, Error> {
        let entry = self.stat(user, path).await?.ok().flatten();
        Ok(entry.filter(|entry| entry.kind() == FileKind::Directory))
    }

    async fn stat(&self, user: &str, path: &Path) -> Result<Answer, Error> {
        let path = path.to_string_lossy().into_owned();
        answer(&mut self.call(user, Call::Stat(Stat { path })).await?.frames).await
    }

    async fn call(&self, user: &str, call: Call) -> Result<GuestCall, Error> {
        let (user, call) = (user.to_owned(), Some(call));
        let request = Request { user, call };
        (self.scheduler.guest(&self.route, &self.actor, request)).await
    }
}

/// A command that has started. Dropping this leaves it running.
pub struct Running(GuestFrames);

impl Running {
    /// Logs its output, and gives how it failed, if it did.
    pub async fn follow(mut self, log: Option<&Log>) -> Result<Option<String>, Error> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let write = |line: &mut Vec<u8>, data: &[u8]| {
            log.inspect(|log| log.output(line, data));
        };
        loop {
            match next(&mut self.0).await? {
                Body::Output(output) if output.stream() == OutputStream::Stderr => {
                    write(&mut stderr, &output.data);
                }
                Body::Output(output) => write(&mut stdout, &output.data),
                Body::Exit(exit) => {
                    write(&mut stdout, b"\n");
                    write(&mut stderr, b"\n");
                    return Ok(failure_of(&exit));
                }
                Body::Error(error) => return Err(refusal(error)),
                _ => {}
            }
        }
    }
}

pub async fn close_all(scheduler: &Scheduler, team: TeamId, build: BuildId) -> Result<(), Error> {
    let filter = SandboxFilter {
        metadata: label(build),
        ..SandboxFilter::default()
    };
    let found = scheduler
        .store()
        .sandboxes(team, &filter, None, MAX_CLOSED_AT_ONCE);
    let change = ending(EndCause::Killed, "its build is done with it".into());
    for sandbox in found.await? {
        scheduler.end(sandbox, &change).await?;
    }
    Ok(())
}

fn label(build: BuildId) -> Pairs {
    Pairs::from([(BUILD_LABEL.to_owned(), build.to_string())])
}

async fn next(frames: &mut GuestFrames) -> Result<Body, Error> {
    let frame = frames.next().await.transpose()?;
    let message = "the connection to the build's sandbox was cut";
    let body = frame.and_then(|frame| frame.body);
    body.ok_or_else(|| Error::new(ErrorKind::Unavailable, message))
}

async fn answer(frames: &mut GuestFrames) -> Result<Answer, Error> {
    let mut entry = None;
    loop {
        match next(frames).await? {
            Body::Entry(found) => entry = Some(found),
            Body::Error(error) => return Ok(Err(error)),
            Body::End(_) => return Ok(Ok(entry)),
            _ => {}
        }
    }
}

fn refusal(error: guest::Error) -> Error {
    Error::invalid(error.message)
}

fn failure_of(exit: &Exit) -> Option<String> {
    match (exit.code, exit.signal) {
        (0, _) => None,
        _ if exit.out_of_memory => Some("ran out of memory".into()),
        (code, 0) => Some(format!("ended with exit status {code}")),
        (_, signal) => Some(format!("was ended by signal {signal}")),
    }
}
