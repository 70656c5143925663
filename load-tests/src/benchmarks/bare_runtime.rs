//! The runtime by itself, on a server's own image and at the same size.
//!
//! Nothing is placed, recorded, audited or stored. Networks are made before the clock starts. A
//! command goes straight to the guest's PID 1, since `runsc exec` would pad the baseline with a
//! second start of `runsc`, and Firecracker has no other way in.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use berth_host_agent::driver::firecracker::FirecrackerConfig;
use berth_host_agent::driver::{
    self, Driver, DriverContext, Machine, MachineId, MachineSpec, Priority,
};
use berth_host_agent::guest::{Connection, Guest, GuestKey};
use berth_host_agent::{HostSettings, IsolationChoice, install_guest_agent};
use berth_model::Isolation;
use berth_proto::guest::{Claim, Command, Start, frame::Body, request::Call};
use tempfile::TempDir;
use tokio::runtime::Handle;
use tokio::sync::Mutex;

use crate::probe::{LOGIN_SHELL, Probe, Ran};
use crate::server::HostedMachine;

const PATIENCE: Duration = Duration::from_secs(60);

/// Dropping it removes its machines.
pub struct BareRuntime {
    driver: Arc<dyn Driver>,
    like: MachineSpec,
    key: GuestKey,
    alive: Mutex<Vec<MachineId>>,
    state: TempDir,
    _sockets: TempDir,
}

pub struct BareMachine {
    id: MachineId,
    pub machine: Arc<dyn Machine>,
    key: GuestKey,
}

impl BareRuntime {
    pub async fn like(hosted: &HostedMachine) -> Result<Self> {
        let agent = install_guest_agent(&HostSettings::default().cache_dir)?;
        Self::with_init(hosted, agent).await
    }

    /// `init` is the guest's PID 1.
    pub async fn with_init(hosted: &HostedMachine, init: PathBuf) -> Result<Self> {
        let state = TempDir::with_prefix_in("berth-bench-", "/var/tmp")?;
        let sockets = TempDir::with_prefix_in("berth-bench-", "/run")?;
        let context = DriverContext {
            installation: MachineId::random().as_str()[..8].to_owned(),
            state_dir: state.path().into(),
            run_dir: sockets.path().into(),
            guest_agent: init,
            cache_dir: HostSettings::default().cache_dir,
        };
        let choice = match hosted.isolation {
            Isolation::Gvisor => IsolationChoice::Gvisor,
            Isolation::Firecracker => IsolationChoice::Firecracker,
        };
        let (config, like) = (FirecrackerConfig::default(), hosted.spec.clone());
        let (driver, _) = driver::select(choice, context, config, &like.root_image).await?;
        Ok(Self {
            driver,
            like,
            key: GuestKey::random(),
            alive: Mutex::default(),
            state,
            _sockets: sockets,
        })
    }

    /// Does all for the next `starts` that is not the runtime's own work.
    pub async fn prepare(&self, starts: usize) -> Result<()> {
        while self.driver.prepare_ahead(starts).await? {}
        Ok(())
    }

    /// Does not wait for the guest.
    pub async fn power_on(&self) -> Result<BareMachine> {
        let spec = self.next_spec().await;
        let machine = self.driver.boot(&spec, Priority::Normal).await?;
        let (id, key) = (spec.id, GuestKey::default());
        Ok(BareMachine { id, machine, key })
    }

    /// Gives a machine that takes commands.
    pub async fn boot(&self) -> Result<BareMachine> {
        let mut machine = self.power_on().await?;
        machine.answers().await?;
        let claim = Claim {
            default_user: "user".into(),
            ..Claim::default()
        };
        machine.guest().claim(self.key.clone(), claim).await?;
        machine.key = self.key.clone();
        Ok(machine)
    }

    pub async fn checkpoint(&self, machine: &BareMachine) -> Result<TempDir> {
        let folder = TempDir::new_in(&self.state)?;
        machine.machine.checkpoint(folder.path()).await?;
        Ok(folder)
    }

    /// The checkpoint of a machine that has run a login shell, as Berth's own have.
    pub async fn seed(&self) -> Result<TempDir> {
        let machine = self.boot().await?;
        machine.run(&LOGIN_SHELL).await?;
        let checkpoint = self.checkpoint(&machine).await?;
        self.remove(machine).await?;
        Ok(checkpoint)
    }

    /// Does not wait for the guest.
    pub async fn restore(&self, checkpoint: &TempDir) -> Result<BareMachine> {
        let (spec, folder) = (self.next_spec().await, checkpoint.path());
        let machine = self.driver.restore(&spec, folder, Priority::Normal).await?;
        let (id, key) = (spec.id, self.key.clone());
        Ok(BareMachine { id, machine, key })
    }

    pub async fn remove(&self, machine: BareMachine) -> Result<()> {
        self.driver.remove(&machine.id).await?;
        self.alive.lock().await.retain(|id| *id != machine.id);
        Ok(())
    }

    async fn next_spec(&self) -> MachineSpec {
        let id = self.driver.next_id(Priority::Normal);
        self.alive.lock().await.push(id.clone());
        MachineSpec {
            id,
            ..self.like.clone()
        }
    }
}

impl Drop for BareRuntime {
    fn drop(&mut self) {
        let removals = async {
            self.driver.remove_spares().await;
            for id in self.alive.lock().await.iter() {
                if let Err(error) = self.driver.remove(id).await {
                    eprintln!("cannot remove the machine {id}: {error}");
                }
            }
        };
        tokio::task::block_in_place(|| Handle::current().block_on(removals));
    }
}

impl BareMachine {
    pub async fn answers(&self) -> Result<()> {
        Ok(self.guest().ready().await?)
    }

    pub async fn run(&self, probe: &Probe) -> Result<Ran> {
        let mut call = self.start(probe.program, probe.args).await?;
        let (mut stdout, mut first_output) = (Vec::new(), None);
        loop {
            let (answer, now) = (next(&mut call).await?, Instant::now());
            match answer {
                Body::Output(output) => {
                    stdout.extend(output.data);
                    first_output.get_or_insert(now);
                }
                Body::Exit(exit) => {
                    ensure!(exit.code == 0, "{} ended with {exit:?}", probe.label);
                    return probe.check(Ran {
                        stdout: String::from_utf8(stdout)?,
                        first_output: first_output.unwrap_or(now),
                        ended: now,
                    });
                }
                _ => {}
            }
        }
    }

    /// Starts a program that runs on, and gives the first that it prints.
    pub async fn launch(&self, program: &str, args: &[&str]) -> Result<String> {
        let mut call = self.start(program, args).await?;
        loop {
            match next(&mut call).await? {
                Body::Output(output) => return Ok(String::from_utf8_lossy(&output.data).into()),
                Body::Exit(exit) => bail!("{program} ended with {exit:?}"),
                _ => {}
            }
        }
    }

    async fn start(&self, program: &str, args: &[&str]) -> Result<Connection> {
        let start = Start {
            command: Some(Command {
                program: program.into(),
                args: args.iter().map(ToString::to_string).collect(),
                ..Command::default()
            }),
            ..Start::default()
        };
        Ok(self.guest().open(Call::Start(start)).await?)
    }

    fn guest(&self) -> Guest<'_> {
        Guest {
            link: self.machine.slot(),
            key: self.key.clone(),
            patience: PATIENCE,
        }
    }
}

async fn next(call: &mut Connection) -> Result<Body> {
    let answer = tokio::time::timeout(PATIENCE, call.next()).await??;
    answer.context("the guest ended the call early")
}
