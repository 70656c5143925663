//! Takes a recipe's steps in turn, starting a sandbox only at the first one that is not cached.
//!
//! A cache key names the snapshot before the step, so a step that runs anew misses for all after it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use berth_model::template::{Defaults, Job};
use berth_model::{Caller, Isolation, Pairs, SnapshotId, limits};
use berth_store::Product;
use serde_json::{Value, json};

use super::archive::{self, Entries};
use super::copy::{Selection, cleaned};
use super::log::Log;
use super::workshop::Workshop;
use super::{
    Action, Base, Build, BuildLevel, Dialect, MAX_BUILD_TIME, Recipe, Step, Transfer, Word,
};
use crate::{Error, ErrorKind, Scheduler};

/// After its last use.
const CACHE_KEPT: Duration = Duration::from_secs(7 * 24 * 3600);
/// The guest's own, which a recipe may extend.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const ROOT: &str = "root";
const FURNISH: &str = include_str!("furnish.sh");
/// The names under which E2B's clients and Dockerfiles ask for `base`.
const BASE_IMAGES: [&str; 2] = ["e2bdev/base", "e2bdev/base:latest"];

/// What the base and the steps so far have made.
#[derive(Default)]
pub struct Stage {
    /// `None` for `base`.
    pub snapshot: Option<SnapshotId>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub env: Pairs,
    /// It comes from a container image, and may still lack bash and the default user.
    pub is_bare_image: bool,
    pub min_isolation: Option<Isolation>,
}

pub struct Builder<'a> {
    pub scheduler: &'a Scheduler,
    pub caller: &'a Caller,
    pub build: &'a Build,
    pub recipe: &'a Recipe,
    pub log: &'a Log,
    pub stage: Stage,
    arguments: Pairs,
    force: bool,
    /// Once there is one, its files are the stage's.
    pub workshop: Option<Workshop>,
    /// The upload that was last copied from, and its digest.
    upload: Arc<Entries>,
    upload_digest: Option<String>,
}

impl<'a> Builder<'a> {
    pub fn new(
        scheduler: &'a Scheduler,
        caller: &'a Caller,
        build: &'a Build,
        recipe: &'a Recipe,
        log: &'a Log,
    ) -> Self {
        Self {
            scheduler,
            caller,
            build,
            recipe,
            log,
            stage: Stage::default(),
            arguments: Pairs::new(),
            force: recipe.force,
            workshop: None,
            upload: Arc::default(),
            upload_digest: None,
        }
    }

    pub async fn run(mut self) -> Result<Product, Error> {
        self.log.enter("base");
        let steps = &self.recipe.steps;
        self.log.advance(|progress| progress.steps = steps.len());
        self.stage = self.base().await?;
        self.stage.min_isolation = self.stage.min_isolation.max(self.recipe.min_isolation);
        if self.stage.is_bare_image {
            self.prepare_image().await?;
        }
        for (number, step) in (1..).zip(steps) {
            self.log.enter(number);
            self.log
                .info(&format!("[{number}/{}] {}", steps.len(), step.text));
            self.force |= step.force;
            self.take(step).await.map_err(|error| {
                let place = match step.line {
                    Some(line) => format!("Dockerfile line {line}"),
                    None => format!("step {number}"),
                };
                let text = limits::quoted(&step.text);
                Error::new(error.kind, format!("{place}, {text}: {error}"))
            })?;
            self.log.advance(|progress| progress.steps_done = number);
        }
        self.log.enter("finalize");
        if self.stage.is_bare_image {
            self.furnish(&Defaults::default().user).await?;
        }
        self.finish().await
    }

    async fn base(&self) -> Result<Stage, Error> {
        let (base, name) = (&self.recipe.base, self.recipe.base.name());
        self.log.info(&format!("FROM {name}"));
        if BASE_IMAGES.contains(&name.trim_start_matches("docker.io/")) {
            return Ok(Stage::default());
        }
        let template = match (base, self.scheduler.template(self.caller.team, name).await) {
            (Base::Image(_), _) => return self.pull(name).await,
            (Base::TemplateOrImage(_), Err(error)) if error.kind == ErrorKind::NotFound => {
                return self.pull(name).await;
            }
            (_, found) => found?,
        };
        let Defaults {
            user,
            workdir,
            env,
            min_isolation,
            ..
        } = template.defaults;
        Ok(Stage {
            snapshot: template.snapshot,
            user: Some(user).filter(|user| *user != Defaults::default().user),
            workdir: Some(workdir).filter(|workdir| !workdir.is_empty()),
            env,
            is_bare_image: false,
            min_isolation,
        })
    }

    /// A Dockerfile's steps see the image as Docker shows it, and so it is furnished after them.
    async fn prepare_image(&mut self) -> Result<(), Error> {
        if let Some(workdir) = self.stage.workdir.take() {
            self.enter_folder(&workdir, ROOT).await?;
        }
        if self.recipe.dialect == Dialect::Steps {
            self.furnish(&Defaults::default().user).await?;
        }
        Ok(())
    }

    async fn take(&mut self, step: &Step) -> Result<(), Error> {
        match &step.action {
            Action::Run { argv, user } => {
                let mut job = self.job(argv);
                job.env = self.arguments.clone().into_iter().chain(job.env).collect();
                job.user = user.clone().unwrap_or(job.user);
                let log = self.log;
                if let Some((key, workshop)) = self.unless_cached(json!({ "run": job })).await? {
                    succeed("the command", workshop.run(&job, log).await?)?;
                    self.keep(&key).await?;
                }
            }
            Action::Copy(transfer) => self.copy(transfer).await?,
            Action::Env(pairs) => {
                // All values are read before any is set.
                let variables = self.variables();
                for (name, word) in pairs {
                    let value = word.expand(&variables).map_err(Error::invalid)?;
                    self.stage.env.insert(name.clone(), value);
                    limits::check_variables(&self.stage.env)?;
                }
            }
            Action::Arg(pairs) => {
                for (name, word) in pairs {
                    self.arguments.insert(name.clone(), self.expand(word)?);
                    limits::check_variables(&self.arguments)?;
                }
            }
            Action::Workdir(word) => self.enter_folder(&self.expand(word)?, &self.user()).await?,
            Action::User(word) => self.switch_user(self.expand(word)?).await?,
            Action::Nothing => {
                let notice = "this instruction has no effect on a sandbox";
                self.log.say(BuildLevel::Warn, notice);
            }
        }
        Ok(())
    }

    /// Makes it for `owner`, if need be.
    async fn enter_folder(&mut self, path: &str, owner: &str) -> Result<(), Error> {
        let from = Path::new(self.stage.workdir.as_deref().unwrap_or_default());
        let path = format!("/{}", cleaned(&from.join(path)).display());
        let work = json!({ "folder": path, "user": owner });
        if path != "/"
            && let Some((key, workshop)) = self.unless_cached(work).await?
        {
            workshop.make_folder(owner, &path).await?;
            self.keep(&key).await?;
        }
        self.stage.workdir = Some(path);
        Ok(())
    }

    async fn switch_user(&mut self, user: String) -> Result<(), Error> {
        if user.is_empty() {
            return Err(Error::invalid("the user's name is empty"));
        }
        let may_be_missing = match user == Defaults::default().user {
            true => self.stage.is_bare_image,
            false => self.recipe.dialect == Dialect::Steps && user != ROOT,
        };
        if may_be_missing {
            self.furnish(&user).await?;
        }
        self.stage.user = Some(user);
        Ok(())
    }

    /// Adds the user and `/bin/bash`, where they are missing.
    async fn furnish(&mut self, user: &str) -> Result<(), Error> {
        let job = Job {
            argv: ["/bin/sh", "-c", FURNISH, "sh", user]
                .map(String::from)
                .into(),
            user: ROOT.into(),
            workdir: "/".into(),
            env: Pairs::new(),
        };
        let (log, is_bare) = (self.log, std::mem::take(&mut self.stage.is_bare_image));
        if let Some((key, workshop)) = self.unless_cached(json!({ "furnish": job })).await? {
            if is_bare || !workshop.has_user(user).await? {
                succeed("adding the user and bash", workshop.run(&job, log).await?)?;
            }
            self.keep(&key).await?;
        }
        Ok(())
    }

    async fn copy(&mut self, transfer: &Transfer) -> Result<(), Error> {
        if let Some(digest) = &transfer.archive
            && transfer.archive != self.upload_digest
        {
            let file = self.scheduler.download(self.caller.team, digest).await?;
            let read = tokio::task::spawn_blocking(move || archive::read(file)).await;
            let unreadable = |error| Error::invalid(format!("cannot read the upload: {error}"));
            self.upload = Arc::new(read.map_err(Error::internal)?.map_err(unreadable)?);
            self.upload_digest = Some(digest.clone());
        }
        let (wanted, upload, variables) = (transfer.clone(), self.upload.clone(), self.variables());
        let select = move || {
            let selection = Selection::of(&wanted, &upload, &variables)?;
            Ok::<_, String>((selection.digest(), selection))
        };
        let selected = tokio::task::spawn_blocking(select).await;
        let (digest, selection) = selected.map_err(Error::internal)?.map_err(Error::invalid)?;
        let Job { user, workdir, .. } = self.job(&[]);
        let owner = match &transfer.owner {
            Some(owner) => self.expand(owner)?,
            None => user.clone(),
        };
        let destination = self.expand(&transfer.destination)?;
        let work = json!({ "copy": [digest, destination, owner, user, workdir] });
        let Some((key, workshop)) = self.unless_cached(work).await? else {
            return Ok(());
        };
        let from = match workdir.is_empty() {
            true => workshop.home(&user).await?,
            false => workdir.into(),
        };
        let into_folder = matches!(destination.rsplit('/').next(), Some("" | "." | ".."));
        let destination = match destination.starts_with("~/") {
            true => destination.into(),
            false => from.join(destination),
        };
        workshop
            .copy(&owner, selection, destination, into_folder)
            .await?;
        self.keep(&key).await
    }

    /// Moves on to the cached result of `work`, or else gives where to do it and its key.
    async fn unless_cached(&mut self, work: Value) -> Result<Option<(Key, &Workshop)>, Error> {
        let key = key(self.stage.snapshot, &work);
        if self.workshop.is_none() {
            if let Some(snapshot) = self.cached(&key).await? {
                self.stage.snapshot = Some(snapshot);
                return Ok(None);
            }
            // Copying large changes into the sandbox can take longer than a start may, and each
            // further step would store them again.
            self.flatten_if_large().await?;
            let defaults = Defaults {
                resources: self.build.resources,
                min_isolation: self.stage.min_isolation,
                ..Defaults::default()
            };
            let files = self.stage.snapshot;
            let opened = Workshop::open(self.scheduler, self.caller, self.build, files, defaults);
            self.workshop = Some(opened.await?);
        }
        Ok(self.workshop.as_ref().map(|workshop| (key, workshop)))
    }

    /// Stores the workshop's files as the result of a step.
    async fn keep(&mut self, key: &Key) -> Result<(), Error> {
        if let Some(workshop) = &self.workshop {
            let snapshot = workshop.snapshot(false).await?;
            self.cache(key, snapshot).await?;
            self.stage.snapshot = Some(snapshot);
        }
        Ok(())
    }

    pub async fn cached(&self, key: &Key) -> Result<Option<SnapshotId>, Error> {
        if self.force {
            return Ok(None);
        }
        let store = self.scheduler.store();
        let found = store.cached_step(self.caller.team, key, CACHE_KEPT, MAX_BUILD_TIME);
        Ok(found.await?.inspect(|_| self.log.info("CACHED")))
    }

    pub async fn cache(&self, key: &Key, snapshot: SnapshotId) -> Result<(), Error> {
        let store = self.scheduler.store();
        let saved = store.cache_step(self.caller.team, key, snapshot, CACHE_KEPT);
        let saved = saved.await;
        if saved.is_err() {
            // It may be what took the team over its quota.
            self.scheduler.release(self.caller.team, snapshot).await;
        }
        Ok(saved?)
    }

    fn user(&self) -> String {
        let unnamed = || match self.recipe.dialect {
            Dialect::Dockerfile => ROOT.to_owned(),
            Dialect::Steps => Defaults::default().user,
        };
        self.stage.user.clone().unwrap_or_else(unnamed)
    }

    pub fn job(&self, argv: &[String]) -> Job {
        let unnamed = match self.recipe.dialect {
            Dialect::Dockerfile => "/",
            Dialect::Steps => "",
        };
        Job {
            argv: argv.to_vec(),
            user: self.user(),
            workdir: self.stage.workdir.as_deref().unwrap_or(unnamed).to_owned(),
            env: self.stage.env.clone(),
        }
    }

    fn variables(&self) -> Pairs {
        let mut variables = Pairs::from([("PATH".to_owned(), DEFAULT_PATH.to_owned())]);
        variables.extend(self.arguments.clone());
        variables.extend(self.stage.env.clone());
        variables
    }

    fn expand(&self, word: &Word) -> Result<String, Error> {
        word.expand(&self.variables()).map_err(Error::invalid)
    }
}

pub type Key = [u8; 32];

pub fn key(parent: Option<SnapshotId>, work: &Value) -> Key {
    let material = json!([parent, work]).to_string();
    blake3::derive_key("berth build step v1", material.as_bytes())
}

pub fn succeed(what: &str, failure: Option<String>) -> Result<(), Error> {
    failure.map_or(Ok(()), |how| Err(Error::invalid(format!("{what} {how}"))))
}
