//! A private Postgres, made with the system's `initdb`.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sqlx::{Connection, PgConnection};

use super::confine::{Confinement, make_dir};
use super::service::{Home, Service};
use super::{LocalError, find_on_path};

const USER: &str = "postgres";
/// Debian and Ubuntu keep each major version's programs here, off the `PATH`.
const VERSIONS_DIR: &str = "/usr/lib/postgresql";
const SOCKETS: &str = "postgres";
const SETTINGS: [&str; 6] = [
    "listen_addresses=",
    "port=5432",
    "max_connections=200",
    // Failed statements are their callers' to report; here they would fill the disk.
    "log_min_messages=log",
    "log_checkpoints=off",
    "jit=off",
];

pub struct LocalPostgres {
    service: Service,
    url: String,
}

impl LocalPostgres {
    /// The folder of the newest Postgres on this machine.
    pub fn find() -> Result<PathBuf, LocalError> {
        newest_programs()
    }

    /// Keeps its data in `dir`, which may be any path, and its socket under `run_dir`, which must
    /// be a short one. Both are made, and closed to other users.
    pub async fn start(dir: &Path, run_dir: &Path) -> Result<Self, LocalError> {
        let home = Home::claim("Postgres", dir).await?;
        let data = dir.join("data");
        let programs = programs_for(&data)?;
        if !data.exists() {
            initialise(&home, &programs, &data).await?;
        }

        make_dir(run_dir, 0o700).map_err(LocalError::io("create", run_dir))?;
        let sockets = run_dir.join(SOCKETS);
        // We hold the lock, so these are stale, even if their process ID is in use again.
        for stale in [
            data.join("postmaster.pid"),
            sockets.join(".s.PGSQL.5432.lock"),
        ] {
            ignore_missing(fs::remove_file(&stale)).map_err(LocalError::io("remove", &stale))?;
        }

        let mut confinement = Confinement::as_user(USER)?;
        let mut command = Command::new(programs.join("postgres"));
        command.arg("-D").arg(confinement.share(&data, "data")?);
        command.arg("-k").arg(confinement.share(&sockets, "run")?);
        command.args(SETTINGS.into_iter().flat_map(|setting| ["-c", setting]));
        let service = home.spawn(command, confinement, Signal::SIGINT).await?;

        let url = Self::url_under(run_dir);
        service.wait_until(|| answers(&url)).await?;
        Ok(Self { service, url })
    }

    /// Connects as a superuser, who may create more databases.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The URL of the server that any process has started with this `run_dir`.
    pub fn url_under(run_dir: &Path) -> String {
        let host = run_dir.join(SOCKETS).to_string_lossy().into_owned();
        let host = utf8_percent_encode(&host, NON_ALPHANUMERIC);
        format!("postgres://berth@localhost:5432/postgres?sslmode=disable&host={host}")
    }

    /// Returns if the server ends by itself.
    pub async fn died(&self) -> LocalError {
        self.service.died().await
    }

    pub async fn stop(self) {
        self.service.stop().await;
    }
}

async fn answers(url: &str) -> bool {
    match PgConnection::connect(url).await {
        Ok(connection) => connection.close().await.is_ok(),
        Err(_) => false,
    }
}

/// Works beside `data` and then renames, so that an interrupted first start leaves nothing half made.
async fn initialise(home: &Home, programs: &Path, data: &Path) -> Result<(), LocalError> {
    let draft = data.with_extension("new");
    ignore_missing(fs::remove_dir_all(&draft)).map_err(LocalError::io("remove", &draft))?;
    let mut confinement = Confinement::as_user(USER)?;
    let mut command = Command::new(programs.join("initdb"));
    command.arg("-D").arg(confinement.share(&draft, "data")?);
    // Whoever can reach the socket is trusted: its folder is what keeps others out.
    command.args([
        "--username=berth",
        "--auth-local=trust",
        "--auth-host=reject",
    ]);
    command.args(["--encoding=UTF8", "--locale=C", "--data-checksums"]);
    let initdb = home.spawn(command, confinement, Signal::SIGTERM).await?;
    initdb.succeeded().await?;
    fs::rename(&draft, data).map_err(LocalError::io("rename", &draft))
}

fn packaged(version: &str) -> Option<PathBuf> {
    let programs = Path::new(VERSIONS_DIR).join(version).join("bin");
    programs.join("initdb").is_file().then_some(programs)
}

fn on_path() -> Option<PathBuf> {
    let initdb = find_on_path("initdb")?.canonicalize().ok()?;
    Some(initdb.parent()?.to_owned())
}

/// The folder of the Postgres version that made `data`, or of the newest one for new data.
fn programs_for(data: &Path) -> Result<PathBuf, LocalError> {
    let Ok(version) = fs::read_to_string(data.join("PG_VERSION")) else {
        return newest_programs();
    };
    let (dir, version) = (data.to_owned(), version.trim().to_owned());
    let programs = packaged(&version).or_else(on_path);
    programs.ok_or(LocalError::MissingPostgresVersion { dir, version })
}

fn newest_programs() -> Result<PathBuf, LocalError> {
    let installed = fs::read_dir(VERSIONS_DIR).into_iter().flatten().flatten();
    let newest = installed
        .filter_map(|entry| {
            let version = entry.file_name().into_string().ok()?;
            Some((version.parse::<u32>().ok()?, packaged(&version)?))
        })
        .max();
    let programs = newest.map(|(_, programs)| programs).or_else(on_path);
    programs.ok_or(LocalError::MissingProgram {
        program: "Postgres",
        package: "postgresql",
    })
}

fn ignore_missing(outcome: std::io::Result<()>) -> std::io::Result<()> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
