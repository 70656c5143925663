//! The one task that takes a sandbox from its start to its removal.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use berth_model::Resources;
use berth_proto::guest::Claim;
use berth_proto::host::{EndCause, GetRulesRequest, MemoryUse, StartPath};
use futures::FutureExt;
use tokio::sync::mpsc;
use tokio_util::sync::DropGuard;
use tonic::Status;

use super::{Change, Ending, Phase, Request, Rules, Sandbox};
use crate::clock;
use crate::driver::Death;
use crate::host::Host;
use crate::machines::{Instance, MachineError};
use crate::pool::Origin;
use crate::records::SandboxRecord;
use crate::volumes::Mounts;

const RULES_RETRY_PAUSE: Duration = Duration::from_millis(250);

pub struct Owner {
    host: Arc<Host>,
    sandbox: Arc<Sandbox>,
    record: SandboxRecord,
    requests: mpsc::Receiver<Request>,
    nfs_server: Option<DropGuard>,
}

impl Owner {
    pub fn new(
        host: &Arc<Host>,
        record: SandboxRecord,
        resources: Resources,
        rules: Option<Rules>,
    ) -> Self {
        let (sandbox, requests) = Sandbox::new(&record, resources, rules, host.journal.clone());
        Self {
            host: host.clone(),
            sandbox,
            record,
            requests,
            nfs_server: None,
        }
    }

    pub fn sandbox(&self) -> &Arc<Sandbox> {
        &self.sandbox
    }

    pub async fn start(mut self, origin: Origin, memory_use: MemoryUse) {
        let (host, sandbox) = (self.host.clone(), self.sandbox.clone());
        // It keeps the volumes on this host until the sandbox ends.
        let mut mounts = Mounts::default();
        let identity = self.identity();
        let mut taking = pin!(async {
            mounts = host.prepare_mounts(&sandbox.volumes).await?;
            host.pools
                .take(&origin, memory_use, &mounts, identity)
                .await
        });
        let Some(taken) = sandbox.killed.run_until_cancelled(&mut taking).await else {
            self.announce(killed(&sandbox));
            // The kill is answered at once, but a driver cannot be stopped half way.
            if let Ok((instance, _)) = taking.await {
                host.machines.remove(&instance.spec.id).await;
            }
            return;
        };
        let (mut instance, path) = match taken {
            Ok(taken) => taken,
            Err(error) => return self.fail(self.start_error(error)),
        };
        let equip = sandbox
            .killed
            .run_until_cancelled(self.equip(&mut instance));
        match equip.await {
            Some(Ok(())) => self.run(instance, path).await,
            None => self.end(&instance, killed(&sandbox)).await,
            Some(Err(status)) => {
                host.machines.remove(&instance.spec.id).await;
                self.fail(status);
            }
        }
    }

    /// Goes on where an earlier host agent stopped. There is no egress until the rules are back.
    pub async fn adopt(mut self, instance: Instance) {
        match self.host.serve_volumes(&instance) {
            Ok(server) => self.nfs_server = server,
            Err(error) => {
                tracing::error!(sandbox = %self.sandbox.id, %error, "could not serve volumes")
            }
        }
        self.sandbox.fenced.send_replace(true);
        tokio::spawn(fetch_rules(self.host.clone(), self.sandbox.clone()));
        self.run(instance, StartPath::Unspecified).await;
    }

    /// Gives a claimed machine its volumes, its record and its network.
    async fn equip(&mut self, instance: &mut Instance) -> Result<(), Status> {
        let rules = self.sandbox.known_rules().await?;
        let equip = async {
            self.record.guest_key = instance.key.0.to_vec();
            instance.volumes.clone_from(&self.record.volumes);
            self.nfs_server = self.host.serve_volumes(instance)?;
            instance.mount_volumes().await?;
            Ok(self.save(instance)?)
        };
        equip.await.map_err(|error| self.start_error(error))?;
        self.host.egress.attach(&self.sandbox.id, instance, &rules)
    }

    fn identity(&self) -> Claim {
        Claim {
            hostname: self.record.id.to_string(),
            env: self.record.env.clone(),
            default_user: self.record.default_user.clone(),
            default_workdir: self.record.default_workdir.clone(),
            root_denied: self.record.root_denied,
            max_processes: self.sandbox.resources.max_processes(),
            ..Claim::default()
        }
    }

    async fn run(mut self, instance: Instance, path: StartPath) {
        let (host, sandbox) = (self.host.clone(), self.sandbox.clone());
        let instance = Arc::new(instance);
        sandbox.logs.push("info", how_it_started(path).into());
        sandbox
            .phase
            .send_replace(Phase::Running(instance.clone(), path));
        // Changes are awaited beside the rest, so that a guest that stalls one still ends on time.
        let ending = tokio::select! {
            biased;
            () = sandbox.killed.cancelled() => killed(&sandbox),
            death = instance.machine.died() => died(death, sandbox.resources),
            () = expiry(&sandbox) => Ending::new(EndCause::Expired, "its time ran out"),
            () = host.shutdown.cancelled() => return,
            () = sandbox.keep_fenced(&host, &instance) => return,
            () = self.serve_requests(&instance) => return,
            () = sandbox.samples.keep_taking(&sandbox, &instance) => return,
        };
        self.end(&instance, ending).await;
    }

    async fn serve_requests(&mut self, instance: &Instance) {
        while let Some(Request { change, reply }) = self.requests.recv().await {
            let outcome = match change {
                Change::Deadline(unix_ms) => self.set_deadline(instance, unix_ms),
                Change::Rules(rules) => self.set_rules(instance, rules).await,
                Change::Pausing(snapshot) => {
                    self.record.last_pause = Some(snapshot);
                    self.save(instance).map_err(Status::from)
                }
            };
            // The change stands whether or not its caller still listens.
            let _ = reply.send(outcome);
        }
    }

    fn set_deadline(&mut self, instance: &Instance, unix_ms: i64) -> Result<(), Status> {
        self.record.deadline_unix_ms = unix_ms;
        self.save(instance)?;
        self.sandbox.deadline_unix_ms.send_replace(unix_ms);
        Ok(())
    }

    async fn set_rules(&mut self, instance: &Instance, rules: Arc<Rules>) -> Result<(), Status> {
        let (egress, id) = (&self.host.egress, &self.sandbox.id);
        match self.sandbox.rules() {
            Some(old) if rules.version < old.version => return Ok(()),
            Some(_) => egress.update(id, &rules).await?,
            None => egress.attach(id, instance, &rules)?,
        }
        self.sandbox.rules.send_replace(Some(rules.clone()));
        if rules.policy.root_denied() != self.record.root_denied {
            self.record.root_denied = rules.policy.root_denied();
            self.sandbox.unheld().await;
            let (key, identity) = (instance.key.clone(), self.identity());
            if let Err(error) = instance.guest().claim(key, identity).await {
                // A guest that will not give up root cannot be left running.
                tracing::warn!(sandbox = %self.sandbox.id, %error, "a guest refused its new policy");
                self.sandbox
                    .evict("its guest agent did not take a change of policy".into());
            }
            self.save(instance)?;
        }
        Ok(())
    }

    fn save(&self, instance: &Instance) -> std::io::Result<()> {
        let records = &self.host.machines.records;
        records.save_sandbox(&instance.spec.id, &self.record)
    }

    async fn end(&self, instance: &Instance, ending: Ending) {
        if let Err(error) = instance.machine.kill().await {
            tracing::error!(sandbox = %self.sandbox.id, %error, "could not kill a machine");
        }
        self.host.egress.detach(&self.sandbox.id).await;
        self.announce(ending);
        self.host.machines.remove(&instance.spec.id).await;
    }

    fn announce(&self, ending: Ending) {
        tracing::debug!(sandbox = %self.sandbox.id, reason = ending.reason, "sandbox ended");
        self.host.registry.retire(&self.sandbox, Some(&ending));
        self.host.journal.forget(self.sandbox.id.as_str());
        self.sandbox.phase.send_replace(Phase::Ended(ending));
    }

    fn fail(&self, status: Status) {
        self.host.registry.retire(&self.sandbox, None);
        self.sandbox.phase.send_replace(Phase::Failed(status));
    }

    fn start_error(&self, error: MachineError) -> Status {
        tracing::error!(sandbox = %self.sandbox.id, %error, "could not start a sandbox");
        error.status()
    }
}

/// Follows the deadline as it moves, and lets a pause that has begun finish.
async fn expiry(sandbox: &Sandbox) {
    let mut deadline = sandbox.deadline_unix_ms.subscribe();
    loop {
        let unix_ms = *deadline.borrow_and_update();
        tokio::select! {
            biased;
            _ = deadline.changed() => {}
            () = clock::sleep_until(unix_ms).then(|()| sandbox.no_snapshot()) => return,
        }
    }
}

async fn fetch_rules(host: Arc<Host>, sandbox: Arc<Sandbox>) {
    let fetch = async || {
        let request = GetRulesRequest {
            host: host.id.to_string(),
            sandbox: Some(sandbox.reference()),
        };
        let rules = host.control.get_rules(request).await?.try_into()?;
        sandbox.change(Change::Rules(Arc::new(rules))).await
    };
    let keep_trying = async {
        while let Err(error) = fetch().await {
            tracing::debug!(sandbox = %sandbox.id, %error, "still without rules");
            tokio::time::sleep(RULES_RETRY_PAUSE).await;
        }
    };
    tokio::select! {
        () = keep_trying => {}
        _ = sandbox.gone() => {}
        () = host.shutdown.cancelled() => {}
    }
}

fn killed(sandbox: &Sandbox) -> Ending {
    match sandbox.eviction.get() {
        Some(reason) => Ending::new(EndCause::Crashed, reason),
        None => Ending::new(EndCause::Killed, "it was killed"),
    }
}

fn died(death: Death, resources: Resources) -> Ending {
    match death {
        Death::OutOfMemory => Ending::new(
            EndCause::OutOfMemory,
            format!("it ran out of memory (limit {} MiB)", resources.memory_mib),
        ),
        Death::Exited(last_words) => {
            tracing::warn!(?last_words, "a sandbox stopped by itself");
            Ending::new(EndCause::Crashed, "its kernel stopped or crashed")
        }
    }
}

fn how_it_started(path: StartPath) -> &'static str {
    match path {
        StartPath::Pool => "sandbox started from the warm pool",
        StartPath::Restore => "sandbox restored from a snapshot",
        StartPath::Boot => "sandbox booted, with no memory snapshot to restore",
        StartPath::Unspecified => {
            "sandbox adopted after a restart; earlier lines are in the audit trail"
        }
    }
}
