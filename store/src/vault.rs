//! Encrypts what Postgres must not hold in the clear.
//!
//! A sealed value is a format byte, the ID of its key, a nonce and XChaCha20-Poly1305 ciphertext. It
//! opens only for the row that it was sealed for, so SQL cannot move it to another team or name.

use berth_model::mcp::ServerId;
use berth_model::volume::VolumeId;
use berth_model::{SandboxId, TeamId};
use chacha20poly1305::XChaCha20Poly1305;
use chacha20poly1305::aead::{Aead, KeyInit, Payload};

use crate::error::parse;
use crate::{Store, StoreError};

const FORMAT: u8 = 1;
const HEADER_BYTES: usize = 9;
const NONCE_BYTES: usize = 24;

/// The row that a sealed value belongs to.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    InstallationKey(&'a str),
    Secret(TeamId, &'a str),
    Access(TeamId, &'a SandboxId),
    VolumeToken(VolumeId),
    McpGrant(ServerId),
    /// An OAuth flow under way, which the person who began it carries.
    McpAttempt(ServerId, &'a str),
}

impl Place<'_> {
    fn label(self) -> String {
        match self {
            Self::InstallationKey(name) => format!("key {name}"),
            Self::Secret(team, name) => format!("secret {team} {}", name.to_ascii_lowercase()),
            Self::Access(team, sandbox) => format!("access {team} {sandbox}"),
            Self::VolumeToken(volume) => format!("volume token {volume}"),
            Self::McpGrant(server) => format!("MCP grant {server}"),
            Self::McpAttempt(server, person) => format!("MCP attempt {server} {person}"),
        }
    }
}

struct Key {
    header: [u8; HEADER_BYTES],
    cipher: XChaCha20Poly1305,
}

impl Key {
    fn derive(master_key: &[u8; 32]) -> Self {
        let id = blake3::derive_key("berth vault key ID v1", master_key);
        let mut header = [FORMAT; HEADER_BYTES];
        header[1..].copy_from_slice(&id[..HEADER_BYTES - 1]);
        let key = blake3::derive_key("berth vault v1", master_key);
        let cipher = XChaCha20Poly1305::new(&key.into());
        Self { header, cipher }
    }
}

pub struct Vault {
    current: Key,
    retired: Vec<Key>,
}

impl Vault {
    /// Seals under `master_key`, and also opens what the retired keys sealed.
    pub fn new(master_key: &[u8; 32], retired_keys: &[[u8; 32]]) -> Self {
        Self {
            current: Key::derive(master_key),
            retired: retired_keys.iter().map(Key::derive).collect(),
        }
    }

    pub fn seal(&self, place: Place<'_>, plain: &[u8]) -> Result<Vec<u8>, StoreError> {
        let (nonce, label) = (rand::random::<[u8; NONCE_BYTES]>(), place.label());
        let payload = Payload {
            msg: plain,
            aad: label.as_bytes(),
        };
        let ciphertext = self.current.cipher.encrypt(&nonce.into(), payload);
        Ok([
            &self.current.header[..],
            &nonce,
            &ciphertext.map_err(StoreError::value)?,
        ]
        .concat())
    }

    pub fn open(&self, place: Place<'_>, sealed: &[u8]) -> Result<Vec<u8>, StoreError> {
        let label = place.label();
        let damaged = || StoreError::Value(format!("the encrypted {label} was altered"));
        let (header, rest) = sealed.split_first_chunk().ok_or_else(damaged)?;
        let (nonce, msg) = rest
            .split_first_chunk::<NONCE_BYTES>()
            .ok_or_else(damaged)?;
        let mut keys = std::iter::once(&self.current).chain(&self.retired);
        let key = keys
            .find(|key| key.header == *header)
            .ok_or(StoreError::WrongMasterKey)?;
        let payload = Payload {
            msg,
            aad: label.as_bytes(),
        };
        key.cipher
            .decrypt(&(*nonce).into(), payload)
            .map_err(|_| damaged())
    }

    fn reseal(&self, place: Place<'_>, sealed: &[u8]) -> Result<Vec<u8>, StoreError> {
        self.seal(place, &self.open(place, sealed)?)
    }
}

impl Store {
    /// The installation's key of this name, which becomes `fresh` if there is none yet.
    pub async fn installation_key(
        &self,
        vault: &Vault,
        name: &str,
        fresh: &[u8],
    ) -> Result<Vec<u8>, StoreError> {
        let place = Place::InstallationKey(name);
        let sealed = sqlx::query_scalar!(
            "INSERT INTO installation_keys (name, sealed) VALUES ($1, $2)
             ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING sealed",
            name,
            vault.seal(place, fresh)?,
        );
        vault.open(place, &sealed.fetch_one(&self.db).await?)
    }

    /// Across teams: moves all that a retired key sealed to the current one, or nothing.
    pub async fn reseal(&self, vault: &Vault) -> Result<(), StoreError> {
        let current = &vault.current.header[..];
        let mut transaction = self.db.begin().await?;

        let keys = sqlx::query!(
            "SELECT name, sealed FROM installation_keys WHERE position($1 IN sealed) <> 1 FOR UPDATE",
            current,
        );
        for key in keys.fetch_all(&mut *transaction).await? {
            let sealed = vault.reseal(Place::InstallationKey(&key.name), &key.sealed)?;
            sqlx::query!(
                "UPDATE installation_keys SET sealed = $2 WHERE name = $1",
                key.name,
                sealed
            )
            .execute(&mut *transaction)
            .await?;
        }

        let secrets = sqlx::query!(
            "SELECT id, team, name, sealed FROM secrets WHERE position($1 IN sealed) <> 1 FOR UPDATE",
            current,
        );
        for secret in secrets.fetch_all(&mut *transaction).await? {
            let place = Place::Secret(TeamId(secret.team), &secret.name);
            let sealed = vault.reseal(place, &secret.sealed)?;
            sqlx::query!(
                "UPDATE secrets SET sealed = $2 WHERE id = $1",
                secret.id,
                sealed
            )
            .execute(&mut *transaction)
            .await?;
        }

        let sandboxes = sqlx::query!(
            r#"SELECT id, team, access AS "access!" FROM sandboxes
               WHERE position($1 IN access) <> 1 FOR UPDATE"#,
            current,
        );
        for sandbox in sandboxes.fetch_all(&mut *transaction).await? {
            let id = parse(&sandbox.id)?;
            let sealed = vault.reseal(Place::Access(TeamId(sandbox.team), &id), &sandbox.access)?;
            sqlx::query!(
                "UPDATE sandboxes SET access = $2 WHERE id = $1",
                sandbox.id,
                sealed
            )
            .execute(&mut *transaction)
            .await?;
        }

        let grants = sqlx::query!(
            r#"SELECT id, sealed AS "sealed!" FROM mcp_servers
               WHERE position($1 IN sealed) <> 1 FOR UPDATE"#,
            current,
        );
        for grant in grants.fetch_all(&mut *transaction).await? {
            let sealed = vault.reseal(Place::McpGrant(ServerId(grant.id)), &grant.sealed)?;
            sqlx::query!(
                "UPDATE mcp_servers SET sealed = $2 WHERE id = $1",
                grant.id,
                sealed
            )
            .execute(&mut *transaction)
            .await?;
        }
        Ok(transaction.commit().await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_in_its_place_and_under_its_key() {
        let (old, new, team) = ([1; 32], [2; 32], TeamId::random());
        let (vault, place) = (Vault::new(&old, &[]), Place::Secret(team, "TOKEN"));
        let sealed = vault.seal(place, b"hunter2").unwrap();
        assert_ne!(sealed, vault.seal(place, b"hunter2").unwrap());
        assert_eq!(
            vault.open(Place::Secret(team, "token"), &sealed).unwrap(),
            b"hunter2"
        );

        for elsewhere in [
            Place::Secret(team, "other"),
            Place::Secret(TeamId::random(), "TOKEN"),
        ] {
            assert!(vault.open(elsewhere, &sealed).is_err());
        }
        for length in 0..sealed.len() {
            assert!(vault.open(place, &sealed[..length]).is_err());
        }
        let stranger = Vault::new(&new, &[]).open(place, &sealed);
        assert!(matches!(stranger, Err(StoreError::WrongMasterKey)));
        assert_eq!(
            Vault::new(&new, &[old]).open(place, &sealed).unwrap(),
            b"hunter2"
        );
    }
}
