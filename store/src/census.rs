//! Figures about the whole installation, for its metrics.

use std::collections::HashMap;

use berth_model::State;
use berth_model::audit::Event;
use chrono::{DateTime, Utc};

use crate::error::parse;
use crate::{Store, StoreError};

impl Store {
    /// Of every team, leaving out those that have ended.
    pub async fn count_sandboxes(&self) -> Result<HashMap<State, i64>, StoreError> {
        // Naming teams and states lets an index skip the ended ones, which are most of the table.
        let rows = sqlx::query!(
            r#"SELECT state, count(*) AS "count!" FROM sandboxes
               WHERE team = ANY(ARRAY(SELECT id FROM teams))
                   AND state IN ('starting', 'running', 'paused')
               GROUP BY state"#
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(|row| Ok((parse(&row.state)?, row.count)))
            .collect()
    }

    /// When the event happened that has waited longest to be chained.
    pub async fn first_unchained_time(&self) -> Result<Option<DateTime<Utc>>, StoreError> {
        let first = sqlx::query_scalar!("SELECT event FROM audit_inbox ORDER BY arrival LIMIT 1");
        let first = first.fetch_optional(&self.db).await?;
        let event = first.and_then(|json| serde_json::from_str::<Event>(&json).ok());
        Ok(event.map(|event| event.time))
    }
}
