//! The hosts that have reported. They belong to no team.

use berth_model::HostId;
use berth_model::placement::HostFacts;
use chrono::{DateTime, Utc};

use crate::error::parse;
use crate::{Store, StoreError};

#[derive(Clone, Debug)]
pub struct SeenHost {
    pub facts: HostFacts,
    pub seen_at: DateTime<Utc>,
}

impl Store {
    /// Does not wait for the disk, since the host's next report says it all again.
    pub async fn save_host(&self, host: &SeenHost) -> Result<(), StoreError> {
        let facts = &host.facts;
        sqlx::query!(
            "INSERT INTO hosts
                 (id, name, address, isolation, runtime_version, templates, registries, seen_at)
             SELECT $1, $2, $3, $4, $5, $6, $7, $8 WHERE commit_durably(false)
             ON CONFLICT (id) DO UPDATE SET
                 name = $2, address = $3, isolation = $4, runtime_version = $5, templates = $6,
                 registries = $7, seen_at = $8",
            facts.id.0,
            facts.name,
            facts.address,
            facts.isolation.as_str(),
            facts.runtime_version,
            &facts.templates,
            &facts.registries,
            host.seen_at,
        )
        .execute(&self.db)
        .await?;
        Ok(())
    }

    pub async fn hosts(&self) -> Result<Vec<SeenHost>, StoreError> {
        let rows = sqlx::query!(
            "SELECT id, name, address, isolation, runtime_version, templates, registries, seen_at
             FROM hosts",
        );
        let hosts = rows.fetch_all(&self.db).await?.into_iter().map(|row| {
            let facts = HostFacts {
                id: HostId(row.id),
                name: row.name,
                address: row.address,
                isolation: parse(&row.isolation)?,
                runtime_version: row.runtime_version,
                templates: row.templates,
                registries: row.registries,
            };
            let seen_at = row.seen_at;
            Ok(SeenHost { facts, seen_at })
        });
        hosts.collect()
    }
}
