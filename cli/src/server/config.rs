//! The operator's configuration: a TOML file, with `BERTH_<TABLE>_<KEY>` variables laid over it.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use berth_gateway::EgressConfig;
use berth_host_agent::HostSettings;
use berth_model::policy::AddressGuard;
use berth_scheduler::{OidcSettings, SchedulerConfig, Webhook};
use berth_snapshotter::ObjectsConfig;
use ipnet::IpNet;
use serde::Deserialize;
use toml::{Table, Value};

use super::fleet_settings::FleetSettings;

/// The fields of [`Config`].
const TABLES: &[&str] = &[
    "api",
    "approvals",
    "audit",
    "database",
    "egress",
    "fleet",
    "host",
    "mcp",
    "objects",
    "oidc",
    "scheduler",
    "telemetry",
    "webhooks",
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub api: ApiSettings,
    pub approvals: ApprovalSettings,
    pub audit: AuditSettings,
    pub database: DatabaseSettings,
    pub egress: EgressConfig,
    pub fleet: FleetSettings,
    pub host: HostSettings,
    pub objects: ObjectsConfig,
    pub mcp: DestinationSettings,
    pub oidc: OidcSettings,
    pub scheduler: SchedulerSettings,
    pub telemetry: berth_telemetry::Settings,
    pub webhooks: DestinationSettings,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ApiSettings {
    pub listen: SocketAddr,
    pub sandbox_domain: Option<Domain>,
    pub public_url: Option<String>,
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
}

impl Default for ApiSettings {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 7070).into(),
            sandbox_domain: None,
            public_url: None,
            tls_certificate: None,
            tls_key: None,
        }
    }
}

/// A host name, with a port if it needs one.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Domain(pub String);

impl TryFrom<String> for Domain {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let known = |byte: u8| byte.is_ascii_alphanumeric() || b".-:".contains(&byte);
        match !text.is_empty() && text.bytes().all(known) {
            true => Ok(Self(text.trim_matches('.').to_ascii_lowercase())),
            false => Err("expected a name such as sandboxes.example.com, with no scheme or `*`"),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ApprovalSettings {
    webhook_url: Option<String>,
    webhook_secret: Option<String>,
}

impl ApprovalSettings {
    pub fn webhook(&self) -> Result<Option<Webhook>> {
        match (&self.webhook_url, &self.webhook_secret) {
            (Some(url), Some(secret)) => Ok(Some(Webhook::new(url, secret)?)),
            (Some(_), None) => bail!("approvals.webhook_url needs approvals.webhook_secret"),
            (None, _) => Ok(None),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuditSettings {
    retention_days: Option<NonZeroU32>,
}

impl AuditSettings {
    pub fn retention(&self) -> Duration {
        let days = |days: NonZeroU32| Duration::from_hours(24) * days.get();
        self.retention_days
            .map_or(SchedulerConfig::DEFAULT_AUDIT_RETENTION, days)
    }
}

/// A server that is not named here is started privately.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DatabaseSettings {
    pub postgres_url: Option<String>,
    pub redis_url: Option<String>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SchedulerSettings {
    pub pool_target: u32,
}

impl Default for SchedulerSettings {
    fn default() -> Self {
        Self {
            pool_target: SchedulerConfig::DEFAULT_POOL_TARGET,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DestinationSettings {
    private_ranges_allowed: Vec<IpNet>,
}

impl DestinationSettings {
    pub fn guard(&self) -> AddressGuard {
        AddressGuard {
            opened: self.private_ranges_allowed.clone(),
            ..AddressGuard::default()
        }
    }
}

impl Config {
    /// With a file, relative paths start from its folder.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        let Some(file) = file else {
            return overlay(Table::new(), variables);
        };
        let shown = file.display();
        let text = std::fs::read_to_string(file).with_context(|| format!("cannot read {shown}"))?;
        let table = parse(&text).with_context(|| shown.to_string())?;
        let mut config = overlay(table, variables)?;
        let folder = std::path::absolute(file)?.with_file_name("");
        let (host, roots) = (&mut config.host, &mut config.egress.extra_roots);
        for path in roots
            .iter_mut()
            .chain(&mut config.api.tls_certificate)
            .chain(&mut config.api.tls_key)
            .chain(&mut host.base_image)
            .chain(&mut config.fleet.master_key_file)
            .chain(&mut config.fleet.join_token_file)
            .chain([&mut host.cache_dir])
        {
            *path = folder.join(&path);
        }
        Ok(config)
    }
}

/// Checks the file by itself, while errors can still be traced to its lines.
fn parse(text: &str) -> Result<Table> {
    let checked = toml::from_str::<Config>(text).and_then(|_| text.parse());
    // The library's own rendering quotes the line, which may hold a password.
    checked.map_err(|error| match error.span() {
        Some(span) => {
            let line = text
                .bytes()
                .take(span.start)
                .filter(|&byte| byte == b'\n')
                .count()
                + 1;
            anyhow!("line {line}: {}", error.message())
        }
        None => anyhow!("{}", error.message()),
    })
}

fn overlay(mut file: Table, variables: impl Iterator<Item = (String, String)>) -> Result<Config> {
    for (name, text) in variables {
        if let Some((table, key)) = setting_named_by(&name).filter(|_| !text.is_empty()) {
            file = with_setting(&file, table, &key, &text).context(name)?;
        }
    }
    Ok(file.try_into()?)
}

fn setting_named_by(variable: &str) -> Option<(&'static str, String)> {
    let name = variable.strip_prefix("BERTH_")?.to_ascii_lowercase();
    let (table, key) = name.split_once('_')?;
    Some((
        TABLES.iter().copied().find(|&known| known == table)?,
        key.to_owned(),
    ))
}

/// Reads `text` as TOML where the setting takes that, and otherwise as a string without quotes.
fn with_setting(file: &Table, table: &str, key: &str, text: &str) -> Result<Table> {
    let attempt = |value: Value| {
        let mut file = file.clone();
        let entry = file.entry(table).or_insert_with(|| Table::new().into());
        let settings = entry.as_table_mut().context("its table is not a table")?;
        settings.insert(key.to_owned(), value);
        let checked = file.clone().try_into::<Config>();
        checked.map_err(|error| anyhow!("{}", error.message()))?;
        Ok(file)
    };
    match text.parse() {
        Ok(value) => attempt(value).or_else(|error| attempt(text.into()).or(Err(error))),
        Err(_) => attempt(text.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
        let variables = variables
            .iter()
            .map(|&(name, value)| (name.into(), value.into()));
        let config = parse(text).and_then(|table| overlay(table, variables));
        config.map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_file_saved_on_windows_means_the_same() {
        let config = load("\u{feff}[host]\r\nmax_sandboxes = 7\r\n", &[]).unwrap();
        assert_eq!(config.host.max_sandboxes, 7);
    }

    #[test]
    fn errors_name_the_line_and_do_not_quote_it() {
        for (text, expected) in [
            (
                "\u{feff}[host]\r\n\r\nmax_sandbox = 7",
                "line 3: unknown field `max_sandbox`",
            ),
            ("# one\n[hots]", "line 2: unknown field `hots`"),
            ("[host]\nmax_sandboxes = -1", "line 2: invalid value"),
            (
                "[api]\nsandbox_domain = 'https://a.test'",
                "line 2: expected a name",
            ),
            (
                "[database]\npostgres_url = postgres://u:hunter2@db",
                "line 2: ",
            ),
        ] {
            let error = load(text, &[]).err().unwrap();
            assert!(
                error.starts_with(expected) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }

    #[test]
    fn variables_override_the_file() {
        let variables = [
            ("BERTH_HOST_MAX_SANDBOXES", "9"),
            ("BERTH_HOST_CACHE_DIR", "2024"),
            ("BERTH_DATABASE_REDIS_URL", "redis://cache:6379"),
            ("BERTH_DATABASE_POSTGRES_URL", ""),
            ("BERTH_TOKEN", "not a setting"),
        ];
        let config = load("[host]\nmax_sandboxes = 7\nmemory_mib = 5", &variables).unwrap();
        assert_eq!(
            (config.host.max_sandboxes, config.host.memory_mib),
            (9, Some(5))
        );
        assert_eq!(config.host.cache_dir, Path::new("2024"));
        assert_eq!(config.database.redis_url.unwrap(), "redis://cache:6379");
        assert_eq!(config.database.postgres_url, None);
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (name, value) in [
            ("BERTH_HOST_MAX_SANDBOXES", "many"),
            ("BERTH_HOST_MAX", "1"),
        ] {
            let error = load("", &[(name, value)]).err().unwrap();
            assert!(error.starts_with(&format!("{name}: ")), "{error}");
        }
    }
}
