//! Making, finding and deleting volumes. Hosts alone touch their images.

mod content;
mod hosts;
mod mounts;

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use berth_model::audit::Event;
use berth_model::limits::{check_range, quoted};
use berth_model::volume::{self, MAX_VOLUMES_PER_TEAM, Volume, VolumeId};
use berth_model::{Caller, Permission};
use berth_proto::host::volume_open::{Call, Format};
use berth_store::{Place, Vault, VolumeInsertion, VolumeRemoval};
use serde_json::json;

pub use self::content::{VolumeBytes, VolumeContent};
pub(crate) use self::mounts::mounts_for_host;
use crate::{Error, ErrorKind, Scheduler, now};

pub(crate) const SWEEP_EVERY: Duration = Duration::from_secs(60);
const TOKEN_PREFIX: &str = "berthvol_";

impl Scheduler {
    pub async fn create_volume(
        &self,
        caller: &Caller,
        name: &str,
        size_mib: Option<u32>,
    ) -> Result<Volume, Error> {
        self.require(caller, Permission::Volumes).await?;
        volume::check_name(name)?;
        let size_mib = size_mib.unwrap_or(volume::DEFAULT_SIZE_MIB);
        let volume = Volume {
            id: VolumeId::random(),
            team: caller.team,
            name: name.to_owned(),
            size_mib: check_range("the volume's size in MiB", size_mib, volume::SIZE_MIB)?,
            created_at: now(),
        };
        let event = event("volume.create", caller, &volume);
        self.operation(volume.team, |scheduler| async move {
            scheduler.claim_volume_name(&volume).await?;
            let format = Call::Format(Format { size_mib });
            let made = async {
                scheduler.call_holder(&volume, "", format).await?;
                match scheduler.store().publish_volume(&volume, &event).await? {
                    true => Ok(()),
                    false => Err(Error::internal(
                        "a volume was swept while it was being made",
                    )),
                }
            };
            let Err(error) = made.await else {
                return Ok(volume);
            };
            if scheduler.store().abandon_volume(&volume).await? {
                scheduler.destroy_volume(volume.id).await;
            }
            Err(error)
        })
        .await
    }

    async fn claim_volume_name(&self, volume: &Volume) -> Result<(), Error> {
        match self.store().insert_volume(volume).await? {
            VolumeInsertion::Done => Ok(()),
            VolumeInsertion::NameTaken => {
                let message = format!("a volume named {} already exists", quoted(&volume.name));
                Err(Error::new(ErrorKind::Conflict, message))
            }
            VolumeInsertion::TooMany => {
                let message = format!("a team can have {MAX_VOLUMES_PER_TEAM} volumes at most");
                Err(Error::new(ErrorKind::Exhausted, message))
            }
        }
    }

    pub async fn volume(&self, caller: &Caller, id_or_name: &str) -> Result<Volume, Error> {
        let found = match id_or_name.contains('\0') {
            true => None,
            false => self.store().volume(caller.team, id_or_name).await?,
        };
        found.ok_or_else(|| no_volume(id_or_name))
    }

    /// All of the team's, by name.
    pub async fn volumes(&self, caller: &Caller) -> Result<Vec<Volume>, Error> {
        Ok(self.store().volumes(caller.team).await?)
    }

    /// Refused while a sandbox mounts it, even a paused one.
    pub async fn remove_volume(&self, caller: &Caller, id_or_name: &str) -> Result<(), Error> {
        self.require(caller, Permission::Volumes).await?;
        let volume = self.volume(caller, id_or_name).await?;
        let event = event("volume.delete", caller, &volume);
        self.operation(volume.team, |scheduler| async move {
            let store = scheduler.store();
            match store.begin_volume_removal(&volume, &event).await? {
                VolumeRemoval::Begun => {
                    scheduler.destroy_volume(volume.id).await;
                    Ok(())
                }
                VolumeRemoval::Missing => Err(no_volume(&volume.name)),
                VolumeRemoval::MountedBy(sandbox) => {
                    let name = quoted(&volume.name);
                    let message =
                        format!("the sandbox {sandbox} mounts the volume {name}; end it first");
                    Err(Error::new(ErrorKind::Conflict, message))
                }
            }
        })
        .await
    }

    /// What fails here is left to the sweep.
    async fn destroy_volume(&self, id: VolumeId) {
        let destroy = async {
            self.destroy_image(id).await?;
            Ok::<_, Error>(self.store().forget_volume(id).await?)
        };
        if let Err(error) = destroy.await {
            tracing::warn!(volume = %id, %error, "cannot delete a volume's image yet");
        }
    }

    /// Clears up after creates and deletes. Safe at any time, on any number of replicas.
    pub async fn sweep_volumes(self) -> Result<(), Error> {
        for id in self.store().volumes_to_sweep().await? {
            self.destroy_volume(id).await;
        }
        for (id, hosts) in self.store().dead_volumes().await? {
            let unconfirmed = self.destroy_remains(id, hosts).await;
            self.store().await_hosts(id, &unconfirmed).await?;
        }
        Ok(())
    }

    /// A token for one volume's content. It holds `credential` in sealed form, so it has no more
    /// rights than that has, and is revoked with it.
    pub fn volume_token(&self, volume: &Volume, credential: &str) -> Result<String, Error> {
        let place = Place::VolumeToken(volume.id);
        let sealed = self
            .token_vault()
            .seal(place, format!("{} {credential}", volume.team).as_bytes())?;
        Ok(format!("{TOKEN_PREFIX}{}", URL_SAFE_NO_PAD.encode(sealed)))
    }

    /// Who a volume's token was given to.
    pub async fn volume_token_holder(&self, id: &str, token: &str) -> Result<Caller, Error> {
        let open = || {
            let sealed = URL_SAFE_NO_PAD.decode(token.strip_prefix(TOKEN_PREFIX)?);
            let place = Place::VolumeToken(id.parse().ok()?);
            String::from_utf8(self.token_vault().open(place, &sealed.ok()?).ok()?).ok()
        };
        let message = "the token is not this volume's; GET /volumes/ID gives one that is";
        let opened = open();
        let held = opened.as_deref().and_then(|text| text.split_once(' '));
        let (team, credential) =
            held.ok_or_else(|| Error::new(ErrorKind::Unauthenticated, message))?;
        self.authenticate_in(credential, Some(team)).await
    }

    /// Under the root key, so that tokens outlast a change of the master key.
    fn token_vault(&self) -> Vault {
        Vault::new(&self.0.keyring.root, &[])
    }
}

fn event(kind: &str, caller: &Caller, volume: &Volume) -> Event {
    let detail = json!({ "volume": volume.id, "name": volume.name, "size_mib": volume.size_mib });
    Event::new(kind, &caller.actor, detail)
}

fn no_volume(id_or_name: &str) -> Error {
    let message = format!("volume {} was not found", quoted(id_or_name));
    Error::new(ErrorKind::NotFound, message)
}
