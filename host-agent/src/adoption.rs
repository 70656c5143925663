//! Takes over the sandboxes that an earlier host agent left running, and removes everything else.

use std::io;
use std::sync::Arc;

use berth_proto::host::EndCause;
use futures::StreamExt;

use crate::guest::GuestKey;
use crate::host::Host;
use crate::machines::Instance;
use crate::records::Leftover;
use crate::sandbox::{Ending, Owner};
use crate::storage::Root;

const AT_ONCE: usize = 16;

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
    let adopted = host.machines.driver.adopt(&record.spec).await;
    let Some(machine) = adopted.map_err(io::Error::other)? else {
        return Err(io::Error::other("it is no longer running"));
    };
    machine.thaw().await.map_err(io::Error::other)?;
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
    };
    let owner = Owner::new(host, sandbox, instance.spec.resources, None);
    host.registry.adopt(owner.sandbox());
    host.machines.tasks.spawn(owner.adopt(instance));
    Ok(())
}
