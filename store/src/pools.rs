//! How many sandboxes of each template the hosts should keep ready.

use std::collections::BTreeMap;

use berth_model::TeamId;

use crate::error::number;
use crate::{Store, StoreError};

impl Store {
    pub async fn set_pool_target(
        &self,
        team: TeamId,
        template: &str,
        target: u32,
    ) -> Result<(), StoreError> {
        sqlx::query!(
            "INSERT INTO pool_targets (team, template, target) VALUES ($1, $2, $3)
             ON CONFLICT (team, template) DO UPDATE SET target = $3",
            team.0,
            template,
            number::<_, i32>(target)?,
        )
        .execute(&self.db)
        .await?;
        Ok(())
    }

    /// Across teams, for the hosts: teams that share a template share its pool, at the greatest
    /// of their targets.
    pub async fn pool_targets(&self) -> Result<BTreeMap<String, u32>, StoreError> {
        let rows = sqlx::query!(
            r#"SELECT template, max(target) AS "target!" FROM pool_targets GROUP BY template"#
        );
        let rows = rows.fetch_all(&self.db).await?.into_iter();
        rows.map(|row| Ok((row.template, number(row.target)?)))
            .collect()
    }
}
