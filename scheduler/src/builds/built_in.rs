//! The templates that come with Berth, other than `base`.
//!
//! Each team builds its own copy on first use, under its own policy and quota.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use berth_model::template::{BASE, DEFAULT_TAG, Reference};
use berth_model::{Caller, Isolation, Pairs, Permission, limits};
use bytes::Bytes;
use chrono::TimeDelta;
use rust_embed::{Embed, EmbeddedFile};
use tokio::sync::Mutex;

use super::{Build, BuildStatus, NewBuild, Recipe, Uploader};
use crate::{Error, ErrorKind, Scheduler, now};

/// For this long after a failed build began, a create reports the failure and starts no other.
const REST_AFTER_FAILURE: TimeDelta = TimeDelta::minutes(10);
const BUILD_POLL: Duration = Duration::from_millis(250);

#[derive(Embed)]
#[folder = "../templates/code-interpreter-v1"]
struct CodeInterpreter;

#[derive(Embed)]
#[folder = "../templates/desktop"]
struct Desktop;

#[derive(Embed)]
#[folder = "../templates/docker"]
struct Docker;

#[derive(Embed)]
#[folder = "../templates/mcp-gateway"]
struct McpGateway;

struct BuiltIn {
    name: &'static str,
    files: fn() -> Vec<(String, EmbeddedFile)>,
    memory_mib: u32,
    /// Why it does not work under gVisor, if it does not.
    needs_firecracker: Option<&'static str>,
}

const BUILT_INS: [BuiltIn; 4] = [
    BuiltIn {
        name: "code-interpreter-v1",
        files: files_of::<CodeInterpreter>,
        memory_mib: 1024,
        needs_firecracker: None,
    },
    BuiltIn {
        name: "desktop",
        files: files_of::<Desktop>,
        memory_mib: 4096,
        needs_firecracker: None,
    },
    BuiltIn {
        name: "docker",
        files: files_of::<Docker>,
        memory_mib: 1024,
        needs_firecracker: Some(
            "gVisor has no cgroups v2, and cannot route or translate containers' traffic",
        ),
    },
    BuiltIn {
        name: "mcp-gateway",
        files: files_of::<McpGateway>,
        memory_mib: 512,
        needs_firecracker: None,
    },
];

fn files_of<Folder: Embed>() -> Vec<(String, EmbeddedFile)> {
    let read = |path: std::borrow::Cow<str>| Some((path.to_string(), Folder::get(&path)?));
    Folder::iter().filter_map(read).collect()
}

impl BuiltIn {
    fn named(name: &str) -> Option<&'static Self> {
        let reference = name.parse::<Reference>().ok()?;
        let wanted = (reference.name.as_str(), reference.tag_or_default());
        BUILT_INS
            .iter()
            .find(|built_in| (built_in.name, DEFAULT_TAG) == wanted)
    }

    /// The Dockerfile, and the whole folder as a tar.
    fn pack(&self) -> io::Result<(String, Bytes)> {
        let (mut dockerfile, mut archive) = (String::new(), tar::Builder::new(Vec::new()));
        for (path, file) in (self.files)() {
            if path == "Dockerfile" {
                dockerfile = String::from_utf8_lossy(&file.data).into_owned();
            }
            let mut header = tar::Header::new_gnu();
            header.set_size(file.data.len() as u64);
            // Embedded files have lost their modes.
            let is_script = file.data.starts_with(b"#!");
            header.set_mode(if is_script { 0o755 } else { 0o644 });
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(0);
            archive.append_data(&mut header, path, &*file.data)?;
        }
        Ok((dockerfile, archive.into_inner()?.into()))
    }
}

impl Scheduler {
    /// Gives the build that is under way, if there is one.
    pub async fn build_built_in(
        &self,
        caller: &Caller,
        name: &str,
        force: bool,
    ) -> Result<Build, Error> {
        // A burst of first creates must not start a build each.
        static STARTING: Mutex<()> = Mutex::const_new(());
        self.require(caller, Permission::Templates).await?;
        let built_in = BuiltIn::named(name).ok_or_else(|| {
            let known = BUILT_INS.map(|built_in| built_in.name).join(", ");
            let name = limits::quoted(name);
            let message = format!("{name} needs a Dockerfile; built in are {BASE}, {known}");
            Error::new(ErrorKind::NotFound, message)
        })?;
        if let Some(reason) = built_in.needs_firecracker
            && !self.0.fleet.offers(Isolation::Firecracker)
        {
            return Err(Error::invalid(format!(
                "the template {} needs Firecracker, which no host runs: {reason}; \
                 `berth doctor` says what a host needs for it",
                built_in.name
            )));
        }
        let _turn = STARTING.lock().await;
        let latest = self.builds(caller, Some(name)).await?.into_iter().next();
        if let Some(build) = latest.filter(|build| build.status == BuildStatus::Building) {
            return Ok(build);
        }
        let (dockerfile, context) = built_in.pack().map_err(Error::internal)?;
        let (digest, length) = (blake3::hash(&context).to_string(), context.len() as u64);
        let content = futures::stream::iter([Ok::<_, Infallible>(context)]);
        self.upload(Uploader::Caller(caller), &digest, Some(length), content)
            .await?;
        let recipe = Recipe {
            force,
            min_isolation: built_in.needs_firecracker.map(|_| Isolation::Firecracker),
            ..Recipe::from_dockerfile(&dockerfile, Some(&digest), &Pairs::new())?
        };
        let new = NewBuild {
            name: built_in.name.to_owned(),
            memory_mib: Some(built_in.memory_mib),
            ..NewBuild::default()
        };
        let id = self.request_build(caller, new).await?.id.to_string();
        self.start_build(caller, &id, recipe).await
    }

    /// Takes the error of a create that found no template. If that is a built-in one, sees that
    /// it is being built, and says so.
    pub(crate) async fn first_use(&self, caller: &Caller, name: &str, absent: Error) -> Error {
        let Some(built_in) = BuiltIn::named(name).filter(|_| absent.kind == ErrorKind::NotFound)
        else {
            return absent;
        };
        let name = built_in.name;
        let build = match self.recent_failure_or_build(caller, name).await {
            Ok(build) => build,
            Err(error) => return error,
        };
        let advice = format!("`berth template build {name}`");
        match build.failure {
            Some(failure) => Error::new(
                ErrorKind::Conflict,
                format!("{name} could not be built ({failure}); {advice} tries again"),
            ),
            None => Error::new(
                ErrorKind::Unavailable,
                format!(
                    "{name} is being built for its first use, which takes some minutes \
                     ({} steps are done); {advice} follows the build",
                    build.progress.steps_done
                ),
            ),
        }
    }

    /// Spares the first create of a template that is quickly built its refusal. Whatever is still
    /// wrong after `wait`, that create says.
    pub async fn await_built_in(&self, caller: &Caller, name: &str, wait: Duration) {
        let building = async {
            while let Err(absent) = self.template(caller.team, name).await
                && self.first_use(caller, name, absent).await.kind == ErrorKind::Unavailable
            {
                tokio::time::sleep(BUILD_POLL).await;
            }
        };
        tokio::time::timeout(wait, building).await.ok();
    }

    async fn recent_failure_or_build(&self, caller: &Caller, name: &str) -> Result<Build, Error> {
        let has_just_failed = |build: &Build| {
            build.status == BuildStatus::Error && now() - build.created_at < REST_AFTER_FAILURE
        };
        let latest = self.builds(caller, Some(name)).await?.into_iter().next();
        if let Some(failed) = latest.filter(has_just_failed) {
            return Ok(failed);
        }
        self.build_built_in(caller, name, false).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_has_a_recipe_that_waits_for_what_it_starts() {
        for built_in in &BUILT_INS {
            let (dockerfile, _) = built_in.pack().unwrap();
            let recipe = Recipe::from_dockerfile(&dockerfile, Some("0"), &Pairs::new()).unwrap();
            assert_eq!(recipe.start.is_some(), recipe.ready.is_some());
        }
    }
}
