//! The archives that steps copy from: in the object store, a team's own, under the uploader's name.

use std::fmt::Display;
use std::fs::File;
use std::pin::pin;
use std::time::Duration;

use berth_model::{Caller, Permission, TeamId, limits};
use bytes::Bytes;
use futures::{Stream, StreamExt};
use object_store::ObjectStoreExt;
use object_store::buffered::BufWriter;
use object_store::path::Path;
use tokio::io::AsyncWriteExt;
use uuid::Uuid;

use crate::{Error, ErrorKind, Scheduler, now};

const MAX_UPLOAD_BYTES: u64 = 1 << 30;
const MAX_TEAM_BYTES: u64 = 20 << 30;
const MAX_DIGEST_BYTES: usize = 128;
const UPLOAD_WAIT: Duration = Duration::from_secs(3600);
const TICKET_LIFE: Duration = Duration::from_secs(3600);
/// After its last use.
const UPLOAD_KEPT: Duration = Duration::from_secs(24 * 3600);
const PARALLEL_PARTS: usize = 2;
const PRUNE_BATCH: u32 = 1000;

pub enum Uploader<'a> {
    Caller(&'a Caller),
    /// What [`Scheduler::upload_ticket`] gave.
    Ticket(&'a str),
}

impl Scheduler {
    pub async fn has_upload(&self, caller: &Caller, digest: &str) -> Result<bool, Error> {
        self.require(caller, Permission::Templates).await?;
        check_digest(digest)?;
        let found = self.store().use_upload(caller.team, digest, UPLOAD_KEPT);
        Ok(found.await?.is_some())
    }

    /// Lets whoever holds it upload under this digest for a while, with no key.
    pub async fn upload_ticket(&self, caller: &Caller, digest: &str) -> Result<String, Error> {
        self.require(caller, Permission::Templates).await?;
        let claim = format!("{}.{}", caller.team, (now() + TICKET_LIFE).timestamp());
        Ok(format!("{claim}.{}", self.sign_ticket(&claim, digest)))
    }

    /// The team that a ticket for this digest was given to.
    fn redeem_ticket(&self, ticket: &str, digest: &str) -> Result<TeamId, Error> {
        let redeem = || {
            let (claim, signature) = ticket.rsplit_once('.')?;
            let (team, expires) = claim.split_once('.')?;
            // Hashes compare in constant time.
            let signed = signature.parse::<blake3::Hash>().ok()? == self.sign_ticket(claim, digest);
            let fresh = expires.parse::<i64>().ok()? > now().timestamp();
            team.parse().ok().filter(|_| signed && fresh)
        };
        let message = "the upload's address is wrong or has expired; ask for another";
        redeem().ok_or_else(|| Error::new(ErrorKind::Unauthenticated, message))
    }

    fn sign_ticket(&self, claim: &str, digest: &str) -> blake3::Hash {
        let key = blake3::derive_key("berth upload ticket v1", &self.0.keyring.root);
        blake3::keyed_hash(&key, format!("{claim}/{digest}").as_bytes())
    }

    /// Stores a tar, which may be gzipped. `length` is what the sender declared.
    pub async fn upload<E: Display>(
        &self,
        uploader: Uploader<'_>,
        digest: &str,
        length: Option<u64>,
        content: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<(), Error> {
        let team = match uploader {
            Uploader::Ticket(ticket) => self.redeem_ticket(ticket, digest)?,
            Uploader::Caller(caller) => {
                self.require(caller, Permission::Templates).await?;
                caller.team
            }
        };
        check_digest(digest)?;
        let most = length.unwrap_or(MAX_UPLOAD_BYTES);
        if most > MAX_UPLOAD_BYTES {
            return Err(too_large());
        }
        let store = self.store();
        let begun = store.begin_upload(team, digest, most, MAX_TEAM_BYTES, UPLOAD_WAIT);
        let id = begun.await?.ok_or_else(|| {
            let gib = MAX_TEAM_BYTES >> 30;
            let message =
                format!("the team's uploads fill {gib} GiB; each goes a day after its last use");
            Error::new(ErrorKind::Exhausted, message)
        })?;
        let mut writer = BufWriter::new(self.0.config.objects.clone(), object(team, id))
            .with_max_concurrency(PARALLEL_PARTS);
        let received = tokio::time::timeout(UPLOAD_WAIT, receive(content, most, &mut writer)).await;
        let stored =
            match received.unwrap_or_else(|_| Err(Error::invalid("the upload took too long"))) {
                Ok(bytes) => writer.shutdown().await.map(|()| bytes).map_err(unavailable),
                Err(error) => {
                    writer.abort().await.ok();
                    Err(error)
                }
            };
        let bytes = stored.as_ref().ok().copied();
        store.end_upload(id, bytes, UPLOAD_KEPT).await?;
        stored.map(drop)
    }

    /// Gives a file without a name.
    pub(super) async fn download(&self, team: TeamId, digest: &str) -> Result<File, Error> {
        check_digest(digest)?;
        let id = self.store().use_upload(team, digest, UPLOAD_KEPT).await?;
        let id = id.ok_or_else(|| Error::invalid(format!("nothing was uploaded as {digest}")))?;
        let found = self.0.config.objects.get(&object(team, id)).await;
        let mut parts = found.map_err(unavailable)?.into_stream();
        let mut file = tokio::fs::File::from_std(tempfile::tempfile().map_err(Error::internal)?);
        while let Some(part) = parts.next().await {
            let part = part.map_err(unavailable)?;
            file.write_all(&part).await.map_err(Error::internal)?;
        }
        file.flush().await.map_err(Error::internal)?;
        Ok(file.into_std().await)
    }

    pub(super) async fn prune_uploads(&self) -> Result<(), Error> {
        loop {
            let expired = self.store().expired_uploads(PRUNE_BATCH).await?;
            if expired.is_empty() {
                return Ok(());
            }
            for (team, id) in expired {
                match self.0.config.objects.delete(&object(team, id)).await {
                    Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => return Err(unavailable(error)),
                }
                self.store().forget_upload(id).await?;
            }
        }
    }
}

async fn receive<E: Display>(
    content: impl Stream<Item = Result<Bytes, E>>,
    most: u64,
    writer: &mut BufWriter,
) -> Result<u64, Error> {
    let cut = |error| Error::invalid(format!("cannot read the upload: {error}"));
    let (mut content, mut bytes) = (pin!(content.map(|part| part.map_err(cut))), 0);
    while let Some(part) = content.next().await.transpose()? {
        bytes += part.len() as u64;
        if bytes > most {
            return Err(too_large());
        }
        writer.put(part).await.map_err(unavailable)?;
    }
    Ok(bytes)
}

fn object(team: TeamId, id: Uuid) -> Path {
    Path::from(format!("uploads/{team}/{id}"))
}

pub(super) fn check_digest(digest: &str) -> Result<(), Error> {
    let plain = digest.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if plain && (1..=MAX_DIGEST_BYTES).contains(&digest.len()) {
        return Ok(());
    }
    let digest = limits::quoted(digest);
    Err(Error::invalid(format!(
        "{digest} is not a digest of up to {MAX_DIGEST_BYTES} letters and digits"
    )))
}

fn too_large() -> Error {
    let mib = MAX_UPLOAD_BYTES >> 20;
    Error::invalid(format!("the upload is over the limit of {mib} MiB"))
}

fn unavailable(cause: impl Display) -> Error {
    tracing::warn!(%cause, "the object store failed");
    let message = "the object store is unavailable; try again";
    Error::new(ErrorKind::Unavailable, message)
}
