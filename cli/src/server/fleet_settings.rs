//! The `[fleet]` table: what `berth serve` and `berth host` need beyond what `berth up` does.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_host_agent::FleetLink;
use berth_model::limits;
use berth_proto::transport::check_address;
use berth_scheduler::FleetTerms;
use serde::Deserialize;

const DAY_SECONDS: u32 = 24 * 3600;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FleetSettings {
    pub master_key_file: Option<PathBuf>,
    pub control_listen: SocketAddr,
    lease_seconds: u32,
    lease_margin_seconds: u32,
    certificate_seconds: u32,

    pub servers: Vec<String>,
    pub join_token: Option<String>,
    pub join_token_file: Option<PathBuf>,
    pub host_listen: SocketAddr,
    pub advertise: Option<String>,
    pub name: Option<String>,
}

impl Default for FleetSettings {
    fn default() -> Self {
        Self {
            master_key_file: None,
            control_listen: (Ipv4Addr::UNSPECIFIED, 7071).into(),
            lease_seconds: 30,
            lease_margin_seconds: 90,
            certificate_seconds: 7 * DAY_SECONDS,
            servers: Vec::new(),
            join_token: None,
            join_token_file: None,
            host_listen: (Ipv4Addr::UNSPECIFIED, 7072).into(),
            advertise: None,
            name: None,
        }
    }
}

impl FleetSettings {
    pub fn terms(&self) -> Result<FleetTerms> {
        let seconds = |key, value, range| {
            limits::check_range(key, value, range).map(|value| Duration::from_secs(value.into()))
        };
        Ok(FleetTerms {
            lease: seconds("fleet.lease_seconds", self.lease_seconds, 5..=DAY_SECONDS)?,
            margin: seconds(
                "fleet.lease_margin_seconds",
                self.lease_margin_seconds,
                5..=DAY_SECONDS,
            )?,
            certificate_life: seconds(
                "fleet.certificate_seconds",
                self.certificate_seconds,
                60..=365 * DAY_SECONDS,
            )?,
        })
    }

    pub fn link(&self) -> Result<FleetLink> {
        ensure!(
            !self.servers.is_empty(),
            "name the replicas with --server HOST:PORT, or in fleet.servers"
        );
        self.servers
            .iter()
            .try_for_each(|server| check_address(server))
            .context("fleet.servers")?;
        self.advertise
            .as_deref()
            .map(check_address)
            .transpose()
            .context("fleet.advertise")?;
        Ok(FleetLink {
            servers: self.servers.clone(),
            listen: self.host_listen,
            advertise: self.advertise.clone(),
            name: self.name.clone(),
            join_token: self.join_token.clone(),
            join_token_file: self.join_token_file.clone(),
        })
    }
}
