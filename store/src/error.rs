//! What can go wrong in the store.

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("Postgres: {0}")]
    Postgres(#[from] sqlx::Error),
    #[error("migrate the database: {0}")]
    Migration(#[from] sqlx::migrate::MigrateError),
    #[error("Redis: {0}")]
    Redis(#[from] redis::RedisError),
    #[error("a value does not fit its column: {0}")]
    Value(String),
    #[error("the database was encrypted under another master key; restore that one as master.key")]
    WrongMasterKey,
}

impl StoreError {
    pub(crate) fn value(cause: impl std::fmt::Display) -> Self {
        Self::Value(cause.to_string())
    }

    /// What to tell the caller, if the function `check_quota` refused the change.
    pub fn exceeded_quota(&self) -> Option<&str> {
        let Self::Postgres(sqlx::Error::Database(error)) = self else {
            return None;
        };
        (error.code()? == "BQ001").then(|| error.message())
    }

    /// Whether the same call may work later.
    pub fn is_transient(&self) -> bool {
        // Connection failures, transactions left idle, rollbacks, exhausted resources and shutdowns.
        const TRANSIENT_CLASSES: [&str; 5] = ["08", "25P03", "40", "53", "57"];
        match self {
            Self::Postgres(sqlx::Error::Database(error)) => error.code().is_some_and(|code| {
                TRANSIENT_CLASSES
                    .iter()
                    .any(|class| code.starts_with(class))
            }),
            Self::Postgres(error) => matches!(
                error,
                sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed
            ),
            Self::Migration(_) | Self::Redis(_) | Self::Value(_) | Self::WrongMasterKey => false,
        }
    }
}

/// Converts between Rust's unsigned numbers and Postgres's signed ones.
pub(crate) fn number<A, B>(value: A) -> Result<B, StoreError>
where
    B: TryFrom<A, Error: std::fmt::Display>,
{
    B::try_from(value).map_err(StoreError::value)
}

pub(crate) fn parse<T>(text: &str) -> Result<T, StoreError>
where
    T: std::str::FromStr<Err: std::fmt::Display>,
{
    text.parse().map_err(StoreError::value)
}
