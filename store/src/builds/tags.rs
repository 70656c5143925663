//! Setting a template's tags, and finding the builds behind them.

use std::collections::HashMap;

use berth_model::audit::Event;
use berth_model::template::Defaults;
use berth_model::{SnapshotId, TeamId};
use sqlx::types::Json;

use super::BuildId;
use crate::database::Connection;
use crate::{Store, StoreError, audit};

/// What tags are to stand for.
#[derive(Clone, Debug)]
pub struct Product {
    pub snapshot: SnapshotId,
    pub defaults: Defaults,
}

impl Store {
    /// For a template that the caller has found in its team.
    pub async fn tag_template(
        &self,
        team: TeamId,
        template_id: &str,
        tags: &[String],
        product: &Product,
        event: &Event,
    ) -> Result<(), StoreError> {
        let mut transaction = self.db.begin().await?;
        set_tags(&mut transaction, template_id, tags, product).await?;
        audit::record(&mut *transaction, team, event).await?;
        Ok(transaction.commit().await?)
    }

    /// The latest build that made each of these snapshots.
    pub async fn builds_of(
        &self,
        team: TeamId,
        snapshots: &[SnapshotId],
    ) -> Result<HashMap<SnapshotId, BuildId>, StoreError> {
        let snapshots: Vec<_> = snapshots.iter().map(|id| id.0).collect();
        let find = sqlx::query!(
            r#"SELECT DISTINCT ON (snapshot) snapshot AS "snapshot!", builds.id
               FROM builds JOIN templates ON templates.id = template
               WHERE team = $1 AND snapshot = ANY($2) ORDER BY snapshot, builds.created_at DESC"#,
            team.0,
            &snapshots,
        );
        let rows = find.fetch_all(&self.db).await?.into_iter();
        let pairs = rows.map(|row| (SnapshotId(row.snapshot), BuildId(row.id)));
        Ok(pairs.collect())
    }
}

/// The tags must differ from each other.
pub(super) async fn set_tags(
    connection: &mut Connection,
    template_id: &str,
    tags: &[String],
    product: &Product,
) -> Result<(), StoreError> {
    let set = sqlx::query!(
        "INSERT INTO template_tags (template, tag, snapshot, defaults)
         SELECT $1, tag, $3, $4 FROM unnest($2::text[]) AS tag
         ON CONFLICT (template, tag) DO UPDATE
             SET snapshot = $3, defaults = $4, source_sandbox = NULL, created_at = now()",
        template_id,
        tags,
        product.snapshot.0,
        Json(&product.defaults) as _,
    );
    set.execute(connection).await?;
    Ok(())
}
