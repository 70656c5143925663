//! Signed statements, kept outside Postgres, of how far a team's chain had come.
//!
//! `audit/TEAM/checkpoints/SEQ.json` pins row SEQ. `audit/TEAM/pruned/SEQ.json` says that retention
//! has removed the rows up to SEQ, so that their absence is no fault.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use berth_model::TeamId;
use berth_model::audit::{Fault, Link};
use chrono::{DateTime, Utc};
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, lock, now};

const FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Claim {
    Checkpoints,
    Pruned,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Statement {
    format: u32,
    team: TeamId,
    claim: Claim,
    pub link: Link,
    pub time: DateTime<Utc>,
}

impl Statement {
    fn path(&self) -> Path {
        folder(self.team, self.claim).join(format!("{:020}.json", self.link.seq))
    }
}

#[derive(Serialize, Deserialize)]
struct Signed {
    /// A `Statement` as JSON, in a string so that the signed bytes are plain to see.
    statement: String,
    /// Ed25519, in hex.
    signature: String,
}

fn folder(team: TeamId, claim: Claim) -> Path {
    let name = match claim {
        Claim::Checkpoints => "checkpoints",
        Claim::Pruned => "pruned",
    };
    Path::from(format!("audit/{team}/{name}"))
}

pub(crate) struct Checkpoints {
    objects: Arc<dyn ObjectStore>,
    key: Ed25519KeyPair,
    /// The last checkpoint that this replica wrote for each team.
    written: Mutex<HashMap<TeamId, Statement>>,
}

impl Checkpoints {
    pub(crate) fn new(objects: Arc<dyn ObjectStore>, root_key: &[u8; 32]) -> Result<Self, Error> {
        let seed = blake3::derive_key("berth audit checkpoint v1", root_key);
        let key = Ed25519KeyPair::from_seed_unchecked(&seed).map_err(Error::internal)?;
        Ok(Self {
            objects,
            key,
            written: Mutex::default(),
        })
    }

    pub(super) fn public_key(&self) -> String {
        hex::encode(self.key.public_key())
    }

    pub(super) fn last_written(&self, team: TeamId) -> Option<Statement> {
        lock(&self.written).get(&team).cloned()
    }

    /// Never replaces a statement, since the earlier one would be the evidence.
    pub(super) async fn write(
        &self,
        team: TeamId,
        claim: Claim,
        link: Link,
    ) -> Result<Statement, Error> {
        let statement = Statement {
            format: FORMAT,
            team,
            claim,
            link,
            time: now(),
        };
        let text = serde_json::to_string(&statement).map_err(Error::internal)?;
        let signature = hex::encode(self.key.sign(text.as_bytes()));
        let signed = serde_json::to_vec(&Signed {
            statement: text,
            signature,
        })
        .map_err(Error::internal)?;
        let only_new = object_store::PutMode::Create.into();
        match self
            .objects
            .put_opts(&statement.path(), signed.into(), only_new)
            .await
        {
            Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => Ok(statement),
            Err(error) => Err(unavailable(error)),
        }
    }

    pub(super) fn remember(&self, statement: Statement) {
        lock(&self.written).insert(statement.team, statement);
    }

    pub(super) async fn remove(&self, statement: &Statement) -> Result<(), Error> {
        match self.objects.delete(&statement.path()).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(unavailable(error)),
        }
    }

    /// In the order of their rows, with a fault for each object that does not bear our signature.
    pub(super) async fn read_all(
        &self,
        team: TeamId,
        claim: Claim,
    ) -> Result<(Vec<Statement>, Vec<Fault>), Error> {
        let listing = self.objects.list(Some(&folder(team, claim)));
        let listing: Vec<_> = listing.try_collect().await.map_err(unavailable)?;
        let (mut statements, mut faults) = (Vec::new(), Vec::new());
        for path in listing.into_iter().map(|object| object.location) {
            let bytes = match async { self.objects.get(&path).await?.bytes().await }.await {
                // A later one has just taken its place.
                Err(object_store::Error::NotFound { .. }) => continue,
                read => read.map_err(unavailable)?,
            };
            match self
                .open(&bytes)
                .filter(|statement| statement.path() == path)
            {
                Some(statement) => statements.push(statement),
                None => faults.push(Fault::BadCheckpoint(path.to_string())),
            }
        }
        statements.sort_by_key(|statement| statement.link.seq);
        Ok((statements, faults))
    }

    fn open(&self, bytes: &[u8]) -> Option<Statement> {
        let signed: Signed = serde_json::from_slice(bytes).ok()?;
        let key = UnparsedPublicKey::new(&ED25519, self.key.public_key());
        key.verify(
            signed.statement.as_bytes(),
            &hex::decode(signed.signature).ok()?,
        )
        .ok()?;
        serde_json::from_str(&signed.statement).ok()
    }
}

fn unavailable(error: object_store::Error) -> Error {
    tracing::warn!(%error, "cannot use the object store for audit checkpoints");
    Error::new(
        ErrorKind::Unavailable,
        "the object store is unavailable; try again",
    )
}
