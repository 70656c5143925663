//! Private Postgres and Redis servers, for `berth up` and for tests.
//!
//! Each listens on a Unix socket in a folder that only the caller can enter, and ends when the
//! process that started it does, however that ends.

mod confine;
mod postgres;
mod redis;
mod service;

use std::io;
use std::path::{Path, PathBuf};

pub use self::postgres::LocalPostgres;
pub use self::redis::LocalRedis;

#[derive(Debug, thiserror::Error)]
pub enum LocalError {
    #[error("{program} is not installed; run `apt-get install {package}`")]
    MissingProgram {
        program: &'static str,
        package: &'static str,
    },
    #[error(
        "{} was made by Postgres {version}, which is not installed; \
         run `apt-get install postgresql-{version}`",
        dir.display()
    )]
    MissingPostgresVersion { dir: PathBuf, version: String },
    #[error("there is no user `{0}` to run as; add it with `useradd --system {0}`")]
    MissingUser(&'static str),
    #[error("{} is in use by another {name} server; stop that one first", dir.display())]
    InUse { name: &'static str, dir: PathBuf },
    #[error("{name} {what}: {last_words} (see {})", log.display())]
    Failed {
        name: &'static str,
        what: String,
        last_words: String,
        log: PathBuf,
    },
    #[error("cannot {action} {}", path.display())]
    Io {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },
}

impl LocalError {
    fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        let path = path.to_owned();
        move |source| Self::Io {
            action,
            path,
            source,
        }
    }
}

fn find_on_path(program: &str) -> Option<PathBuf> {
    let search_path = std::env::var_os("PATH")?;
    std::env::split_paths(&search_path)
        .map(|dir| dir.join(program))
        .find(|path| path.is_file())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use sqlx::{Connection, PgConnection};

    use super::*;

    #[tokio::test]
    async fn postgres_keeps_its_data_in_a_long_closed_path_with_spaces() {
        let root = tempfile::tempdir().unwrap();
        std::fs::set_permissions(root.path(), PermissionsExt::from_mode(0o700)).unwrap();
        let dir = root.path().join("it's a long, long path ".repeat(8));
        let run_dir = root.path().join("run & more");

        let server = LocalPostgres::start(&dir, &run_dir).await.unwrap();
        let mut connection = PgConnection::connect(server.url()).await.unwrap();
        let create = sqlx::query("CREATE TABLE kept AS SELECT 7 AS number");
        create.execute(&mut connection).await.unwrap();
        // Dropped without waiting, as when its parent is killed.
        drop(server);

        let server = LocalPostgres::start(&dir, &run_dir).await.unwrap();
        let mut connection = PgConnection::connect(server.url()).await.unwrap();
        let read = sqlx::query_as("SELECT number, current_setting('listen_addresses') FROM kept");
        let row: (i32, String) = read.fetch_one(&mut connection).await.unwrap();
        assert_eq!(row, (7, String::new()));
        server.stop().await;
    }

    #[tokio::test]
    async fn redis_answers_until_it_is_stopped() {
        let root = tempfile::tempdir().unwrap();
        let (dir, run_dir) = (root.path().join("redis"), root.path().join("run & more"));
        let server = LocalRedis::start(&dir, &run_dir).await.unwrap();
        let client = ::redis::Client::open(server.url()).unwrap();
        assert!(client.get_multiplexed_async_connection().await.is_ok());
        server.stop().await;
        assert!(client.get_multiplexed_async_connection().await.is_err());
    }
}
