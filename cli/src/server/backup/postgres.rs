//! Dumps and loads the database, with Postgres's own programs.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use berth_store::local::LocalPostgres;
use percent_encoding::percent_decode_str;
use tokio::process::Command;
use url::Url;

use crate::server::installation::{DataDir, Installation};

pub struct Database {
    pub url: String,
    /// A private server that was started for this command alone.
    started: Option<(LocalPostgres, Installation)>,
}

impl Database {
    /// Starts the private server if no other is configured and `berth up` does not run it now.
    pub async fn open(dir: &DataDir, configured: Option<&String>) -> Result<Self> {
        let (url, started) = match configured {
            Some(url) => (url.clone(), None),
            None if dir.server()?.is_some() => (LocalPostgres::url_under(&dir.run_dir()?), None),
            None => {
                let installation = Installation::open(DataDir::new(dir.path())?)?;
                let (data, run_dir) = (dir.join("postgres"), installation.run_dir());
                let server = LocalPostgres::start(&data, &run_dir).await?;
                (server.url().to_owned(), Some((server, installation)))
            }
        };
        Ok(Self { url, started })
    }

    pub async fn close(self) {
        if let Some((server, _installation)) = self.started {
            server.stop().await;
        }
    }

    pub async fn dump(&self, instant: &str, to: File) -> Result<()> {
        let arguments = ["--format=custom", "--snapshot", instant];
        self.run("pg_dump", &arguments, Stdio::null(), to.into())
            .await
    }

    /// All or nothing. The tables come to belong to the user that the URL names.
    pub async fn load(&self, from: &Path) -> Result<()> {
        let arguments = [
            "--single-transaction",
            "--no-owner",
            "--no-acl",
            "--no-comments",
        ];
        let dump = File::open(from)?.into();
        self.run("pg_restore", &arguments, dump, Stdio::null())
            .await
    }

    async fn run(&self, program: &str, arguments: &[&str], from: Stdio, to: Stdio) -> Result<()> {
        let (url, password) = without_password(&self.url)?;
        let mut command = Command::new(find(program));
        command
            .args(arguments)
            .args(["--no-password", "--dbname", &url]);
        command.envs(password.map(|password| ("PGPASSWORD", password)));
        command.stdin(from).stdout(to).stderr(Stdio::piped());
        let missing = || format!("cannot run {program}; run: apt-get install postgresql-client");
        let child = command.kill_on_drop(true).spawn().with_context(missing)?;
        let output = child.wait_with_output().await?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{program} failed: {}",
            complaint.trim()
        );
        Ok(())
    }
}

/// The newest version, since these programs refuse a server that is newer than they are.
fn find(program: &str) -> PathBuf {
    let newest = LocalPostgres::find().map(|programs| programs.join(program));
    let newest = newest.ok().filter(|path| path.is_file());
    newest.unwrap_or_else(|| program.into())
}

/// Every user of the machine can read a command line.
fn without_password(url: &str) -> Result<(String, Option<String>)> {
    let mut url = Url::parse(url).context("database.postgres_url is not a URL")?;
    let query = url.query().unwrap_or_default().to_owned();
    let (secret, other): (Vec<&str>, Vec<&str>) = query
        .split('&')
        .partition(|pair| pair.starts_with("password="));
    let in_query = secret
        .last()
        .and_then(|pair| pair.strip_prefix("password="));
    let password = in_query.or(url.password());
    let password = password.map(|text| percent_decode_str(text).decode_utf8_lossy().into_owned());
    // This fails only for a URL that has no place for a password.
    url.set_password(None).ok();
    url.set_query(Some(other.join("&").as_str()).filter(|query| !query.is_empty()));
    Ok((url.into(), password))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_stays_off_the_command_line() {
        for (given, shown) in [
            ("postgres://u:p%40ss@db/berth", "postgres://u@db/berth"),
            (
                "postgres://u@db/b?password=p%40ss&port=1",
                "postgres://u@db/b?port=1",
            ),
        ] {
            let expected = (shown.to_owned(), Some("p@ss".to_owned()));
            assert_eq!(without_password(given).unwrap(), expected);
        }
    }
}
