//! The installation's Postgres and Redis: the operator's own, or private ones.

use std::future::pending;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_store::Store;
use berth_store::local::{LocalError, LocalPostgres, LocalRedis};

use super::config::DatabaseSettings;
use super::installation::Installation;

const RESTART_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct PrivateServers {
    postgres: Option<LocalPostgres>,
    redis: Option<LocalRedis>,
}

impl PrivateServers {
    /// Starts whichever server the settings do not name, and brings the schema up to date.
    pub async fn open_store(
        &mut self,
        installation: &Installation,
        settings: &DatabaseSettings,
    ) -> Result<Store> {
        let (dir, run_dir) = (&installation.dir, installation.run_dir());
        let postgres_url = match &settings.postgres_url {
            Some(url) => url,
            None => {
                let server = LocalPostgres::start(&dir.join("postgres"), &run_dir).await?;
                self.postgres.insert(server).url()
            }
        };
        let redis_url = match &settings.redis_url {
            Some(url) => url,
            None => {
                let server = start_redis(installation).await?;
                self.redis.insert(server).url()
            }
        };
        let store = Store::connect(postgres_url, redis_url, installation.id()).await;
        let store = store.context("cannot connect; check [database] in the configuration")?;
        store.migrate().await.context("cannot update the schema")?;
        Ok(store)
    }

    /// Returns if Postgres ends. Redis holds nothing that matters, so it is just started again.
    pub async fn watch(&mut self, installation: &Installation) -> LocalError {
        let postgres = async {
            match &self.postgres {
                Some(server) => server.died().await,
                None => pending().await,
            }
        };
        let redis = async {
            while let Some(server) = &mut self.redis {
                let cause = server.died().await;
                tracing::warn!(%cause, "starting Redis again");
                tokio::time::sleep(RESTART_PAUSE).await;
                match start_redis(installation).await {
                    Ok(restarted) => *server = restarted,
                    Err(error) => return error,
                }
            }
            pending().await
        };
        tokio::select! {
            error = postgres => error,
            error = redis => error,
        }
    }

    pub async fn stop(self) {
        if let Some(server) = self.redis {
            server.stop().await;
        }
        if let Some(server) = self.postgres {
            server.stop().await;
        }
    }
}

async fn start_redis(installation: &Installation) -> Result<LocalRedis, LocalError> {
    LocalRedis::start(&installation.dir.join("redis"), &installation.run_dir()).await
}
