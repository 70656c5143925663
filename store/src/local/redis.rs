//! A private Redis. It keeps nothing on disk, since losing Redis loses nothing.

use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::net::UnixStream;

use super::confine::{Confinement, make_dir};
use super::service::{Home, Service};
use super::{LocalError, find_on_path};

const SOCKET: &str = "redis.sock";
const ESCAPED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');

pub struct LocalRedis {
    service: Service,
    url: String,
}

impl LocalRedis {
    pub fn find() -> Result<PathBuf, LocalError> {
        find_on_path("redis-server").ok_or(LocalError::MissingProgram {
            program: "Redis",
            package: "redis-server",
        })
    }

    /// Keeps its log in `dir`, which may be any path, and its socket under `run_dir`, which must
    /// be a short one. Both are made, and closed to other users.
    pub async fn start(dir: &Path, run_dir: &Path) -> Result<Self, LocalError> {
        let program = Self::find()?;
        let home = Home::claim("Redis", dir).await?;
        make_dir(run_dir, 0o700).map_err(LocalError::io("create", run_dir))?;
        let sockets = run_dir.join("redis");

        let mut confinement = Confinement::as_user("redis")?;
        let view = confinement.share(&sockets, "run")?;
        let mut command = Command::new(program);
        command.args(["--port", "0", "--save", "", "--unixsocketperm", "600"]);
        command.arg("--unixsocket").arg(view.join(SOCKET));
        command.arg("--dir").arg(view);
        let service = home.spawn(command, confinement, Signal::SIGTERM).await?;

        let socket = sockets.join(SOCKET);
        let answers = || async { UnixStream::connect(&socket).await.is_ok() };
        service.wait_until(answers).await?;
        let path = socket.to_string_lossy();
        let url = format!("unix://{}", utf8_percent_encode(&path, ESCAPED_IN_PATH));
        Ok(Self { service, url })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Returns if the server ends by itself.
    pub async fn died(&self) -> LocalError {
        self.service.died().await
    }

    pub async fn stop(self) {
        self.service.stop().await;
    }
}
