//! The installation's keys.
//!
//! The master key only encrypts. Whatever must outlast a rotation (sandbox tokens, placeholders,
//! the audit chain, identity tokens) rests on keys that are kept in Postgres, encrypted under it.

use berth_model::TeamId;
use berth_model::audit::ChainKey;
use berth_store::{Store, StoreError, Vault};

use crate::identity::IdentityKey;
use crate::{Error, SchedulerConfig};

const PLACEHOLDER_BYTES: usize = 16;

pub(crate) struct Keyring {
    pub vault: Vault,
    pub root: [u8; 32],
    pub identity: IdentityKey,
}

impl Keyring {
    /// Also finishes a rotation, after which the retired keys open nothing.
    pub(crate) async fn open(store: &Store, config: &SchedulerConfig) -> Result<Self, Error> {
        let vault = Vault::new(&config.master_key, &config.retired_master_keys);
        let explain = |error| match error {
            StoreError::WrongMasterKey => Error::invalid(error.to_string()),
            error => error.into(),
        };
        let fresh = rand::random::<[u8; 32]>();
        let root = store
            .installation_key(&vault, "root", &fresh)
            .await
            .map_err(explain)?;
        let fresh = IdentityKey::generate()?;
        let identity = store.installation_key(&vault, "identity", &fresh).await?;
        if !config.retired_master_keys.is_empty() {
            store.reseal(&vault).await.map_err(explain)?;
        }
        Ok(Self {
            vault,
            root: root.as_slice().try_into().map_err(Error::internal)?,
            identity: IdentityKey::from_pkcs8(&identity)?,
        })
    }

    pub(crate) fn chain_key(&self, team: TeamId) -> ChainKey {
        ChainKey::derive(&self.root, team)
    }

    /// The same in all of a team's sandboxes, so that it still works in a copy of one.
    pub(crate) fn placeholder(&self, team: TeamId, secret: &str) -> String {
        let name = secret.to_ascii_lowercase();
        let material = [&self.root[..], team.0.as_bytes(), name.as_bytes()].concat();
        let digest = blake3::derive_key("berth placeholder v1", &material);
        format!(
            "berth_placeholder_{}",
            hex::encode(&digest[..PLACEHOLDER_BYTES])
        )
    }
}
