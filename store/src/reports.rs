//! Noting hosts' reports, and summing up the rows that each is compared with. Across teams.

use std::collections::HashMap;

use berth_model::HostId;
use chrono::{DateTime, Utc};
use sha2::{Digest, Sha256};

use crate::{Standing, Store, StoreError};

#[derive(Clone, Copy, Debug)]
pub struct Contact {
    pub standing: Standing,
    /// What the host must report. `None` while a sandbox of its is starting, ending or overdue.
    pub tally: Option<Tally>,
}

/// Some running sandboxes, in any order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    sandboxes: i64,
    /// Combined by exclusive or. Each is that of the column `sandboxes.fingerprint`.
    fingerprints: i64,
    /// A host's rules are never ahead of the rows, so the sums agree only if every version does.
    rules_versions: i64,
}

impl Tally {
    pub fn add(&mut self, id: &str, generation: u64, deadline_unix_ms: i64, rules_version: u64) {
        let hash: [u8; 32] = Sha256::new()
            .chain_update(id)
            .chain_update(generation.to_be_bytes())
            .chain_update(deadline_unix_ms.to_be_bytes())
            .finalize()
            .into();
        self.sandboxes += 1;
        self.fingerprints ^= i64::from_be_bytes(std::array::from_fn(|index| hash[index]));
        self.rules_versions = self.rules_versions.saturating_add_unsigned(rules_version);
    }
}

impl Store {
    /// Notes a report from each, leaving out those that are unknown or removed. The margin on a
    /// lease covers a write that a crash loses.
    pub async fn hear_hosts(
        &self,
        hosts: &[HostId],
        seen_at: DateTime<Utc>,
    ) -> Result<HashMap<HostId, Contact>, StoreError> {
        // Rows are locked in order, since a host that changes replicas may be in two such statements.
        let heard = sqlx::query!(
            r#"WITH heard AS (
                   UPDATE hosts SET heard_at = (SELECT fleet_uptime()), seen_at = $2
                   WHERE (SELECT commit_durably(false)) AND id = ANY(ARRAY(
                       SELECT id FROM hosts WHERE id = ANY($1) AND removed_at IS NULL
                       ORDER BY id FOR NO KEY UPDATE
                   ))
                   RETURNING id, lost, draining
               )
               SELECT id AS "id!", lost AS "lost!", draining AS "draining!", settled AS "settled?",
                   sandboxes AS "sandboxes?", fingerprints AS "fingerprints?", versions AS "versions?"
               FROM heard, LATERAL (
                   SELECT bool_and(settled) AS settled, sum(sandboxes)::bigint AS sandboxes,
                       bit_xor(fingerprints) AS fingerprints,
                       sum(versions + sandboxes * (
                           SELECT rules_version FROM teams WHERE teams.id = team
                       ))::bigint AS versions
                   FROM (
                       SELECT team, bool_and(fingerprint IS NOT NULL AND deadline > $2) AS settled,
                           count(*) AS sandboxes, bit_xor(fingerprint) AS fingerprints,
                           sum(access_version) AS versions
                       FROM sandboxes WHERE host = heard.id AND observed IN ('starting', 'running')
                       GROUP BY team
                   ) AS of_team
               ) AS held"#,
            &Vec::from_iter(hosts.iter().map(|host| host.0)),
            seen_at,
        );
        let contacts = heard.fetch_all(&self.db).await?.into_iter().map(|row| {
            let standing = Standing {
                draining: row.draining,
                lost: row.lost,
                removed: false,
            };
            let tally = row.settled.unwrap_or(true).then(|| Tally {
                sandboxes: row.sandboxes.unwrap_or(0),
                fingerprints: row.fingerprints.unwrap_or(0),
                rules_versions: row.versions.unwrap_or(0),
            });
            (HostId(row.id), Contact { standing, tally })
        });
        Ok(contacts.collect())
    }
}
