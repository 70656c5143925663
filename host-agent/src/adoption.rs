//! Takes over the sandboxes that an earlier host agent left running, and removes everything else.
//!
//! They are frozen here, and thaw once the control plane has checked their generations.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use berth_proto::host::EndCause;
use futures::StreamExt;
use tokio::time::{Instant, sleep};

use crate::driver::{DriverError, Machine, MachineSpec};
use crate::guest::GuestKey;
use crate::host::Host;
use crate::machines::Instance;
use crate::records::Leftover;
use crate::sandbox::{Ending, Owner};
use crate::storage::Root;

const AT_ONCE: usize = 16;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub async fn adopt_all(host: &Arc<Host>, leftovers: Vec<Leftover>) {
    let adopt_or_remove = async |leftover: Leftover| {
        let (id, sandbox) = (leftover.id.clone(), leftover.sandbox.clone());
        if let Err(error) = adopt(host, leftover).await {
            if let Some(sandbox) = sandbox {
                tracing::warn!(sandbox = %sandbox.id, %error, "could not adopt a sandbox");
                let reason = "it stopped while its host agent was down";
                let ending = Ending::new(EndCause::Crashed, reason);
                host.registry.bury(&sandbox.id, sandbox.generation, &ending);
            }
            host.machines.remove(&id).await;
        }
    };
    let leftovers = futures::stream::iter(leftovers);
    leftovers
        .for_each_concurrent(AT_ONCE, adopt_or_remove)
        .await;
}

async fn adopt(host: &Arc<Host>, leftover: Leftover) -> io::Result<()> {
    let (Some(record), Some(sandbox)) = (leftover.machine, leftover.sandbox) else {
        return Err(io::Error::other("it was never claimed"));
    };
    let Some(machine) = reach(host, &record.spec).await.map_err(io::Error::other)? else {
        return Err(io::Error::other("it is no longer running"));
    };
    let instance = Instance {
        root: Root {
            id: record.root,
            built_in: record.root_is_built_in,
            path: record.spec.root_image.clone(),
            _lease: None,
        },
        spec: record.spec,
        machine,
        key: GuestKey(sandbox.guest_key.clone().into()),
        patience: host.machines.patience,
        volumes: sandbox.volumes.clone(),
    };
    if let Some(snapshot) = sandbox.last_pause {
        host.lease.abandon_pause(snapshot);
    }
    let owner = Owner::new(host, sandbox, instance.spec.resources, None);
    host.registry.adopt(owner.sandbox());
    host.machines.tasks.spawn(owner.adopt(instance));
    Ok(())
}

/// Giving up destroys the sandbox, and a runtime may only be busy with a snapshot that was cut short.
async fn reach(host: &Host, spec: &MachineSpec) -> Result<Option<Arc<dyn Machine>>, DriverError> {
    let give_up = Instant::now() + host.machines.patience * 4;
    loop {
        let attempt = async {
            let machine = host.machines.driver.adopt(spec).await?;
            if let Some(machine) = &machine {
                machine.freeze().await?;
            }
            Ok::<_, DriverError>(machine)
        };
        match attempt.await {
            Err(_) if Instant::now() < give_up => sleep(RETRY_PAUSE).await,
            outcome => return outcome,
        }
    }
}
