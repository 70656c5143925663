//! The pool of Postgres connections, on which no wait is endless.
//!
//! Postgres's own time-outs help only while it can answer. One that is frozen, or behind a link that
//! drops packets, closes no connection, and sqlx would wait on it for good.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use sqlx::pool::PoolConnection;
use sqlx::postgres::{
    PgConnectOptions, PgPoolOptions, PgQueryResult, PgRow, PgStatement, PgTypeInfo,
};
use sqlx::{
    Connection as _, Describe, Either, Execute, Executor, PgConnection, PgPool, Postgres, Result,
    SqlStr,
};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

const MAX_CONNECTIONS: u32 = 16;
pub(crate) const CONNECTION_WAIT: Duration = Duration::from_secs(5);
const SESSION_LIMITS: [(&str, &str); 2] = [
    ("statement_timeout", "30s"),
    // A replica that stalls must not keep its locks from the others.
    ("idle_in_transaction_session_timeout", "15s"),
];
/// Past the statement's own limit, so only a connection that is dead takes this long.
const ANSWER_WAIT: Duration = Duration::from_secs(35);
/// After this long without an answer, a new connection shows whether Postgres is there at all.
const DOUBT_AFTER: Duration = Duration::from_secs(5);
/// A connection that has been idle for longer is tested before use.
const TRUSTED_IDLE: Duration = Duration::from_secs(1);

/// Cheap to clone.
#[derive(Clone, Debug)]
pub(crate) struct Database {
    pool: PgPool,
    /// When the last probe ended, and whether it was answered.
    last_probe: Arc<Mutex<(Instant, bool)>>,
}

impl Database {
    pub(crate) async fn connect(url: &str) -> Result<Self> {
        let options: PgConnectOptions = url.parse()?;
        let pool = PgPoolOptions::new()
            .max_connections(MAX_CONNECTIONS)
            .acquire_timeout(CONNECTION_WAIT)
            .test_before_acquire(false)
            .before_acquire(|connection, use_of| {
                Box::pin(async move {
                    if use_of.idle_for > TRUSTED_IDLE {
                        connection.ping().await?;
                    }
                    Ok(true)
                })
            })
            .connect_with(options.options(SESSION_LIMITS))
            .await?;
        let last_probe = Arc::new(Mutex::new((Instant::now(), true)));
        Ok(Self { pool, last_probe })
    }

    pub(crate) async fn begin(&self) -> Result<Transaction> {
        let mut connection = self.acquire().await?;
        connection.in_transaction = true;
        connection.run(|raw| raw.execute("BEGIN")).await?;
        Ok(Transaction(connection))
    }

    pub(crate) async fn ping(&self) -> Result<()> {
        self.acquire().await?.run(|raw| raw.ping().boxed()).await
    }

    /// One outside the pool, whose waits have no limit.
    pub(crate) async fn unbounded(&self) -> Result<PgConnection> {
        Ok(self.pool.acquire().await?.detach())
    }

    async fn acquire(&self) -> Result<Connection> {
        Ok(Connection {
            raw: Some(self.pool.acquire().await?),
            database: self.clone(),
            in_transaction: false,
        })
    }

    /// Gives `None` if Postgres or this connection has fallen silent.
    async fn answer<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let silence = async {
            loop {
                sleep(DOUBT_AFTER).await;
                if !Box::pin(self.is_there()).await {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            outcome = work => Some(outcome),
            _ = timeout(ANSWER_WAIT, silence) => None,
        }
    }

    /// A refusal is an answer too. All who ask at one time share one probe.
    async fn is_there(&self) -> bool {
        let asked = Instant::now();
        let mut last = self.last_probe.lock().await;
        if last.0 < asked {
            let options = self.pool.connect_options();
            let visit = PgConnection::connect_with(&options).and_then(PgConnection::close);
            let answered = timeout(CONNECTION_WAIT, visit).await.is_ok();
            *last = (Instant::now(), answered);
        }
        last.1
    }
}

/// Dropping it rolls back what it has not committed, and gives it back to the pool.
#[derive(Debug)]
pub(crate) struct Connection {
    /// `None` once it has been given up.
    raw: Option<PoolConnection<Postgres>>,
    database: Database,
    in_transaction: bool,
}

impl Connection {
    async fn run<T>(
        &mut self,
        work: impl for<'c> FnOnce(&'c mut PgConnection) -> BoxFuture<'c, Result<T>>,
    ) -> Result<T> {
        let raw = self.raw.as_deref_mut().ok_or_else(silent)?;
        let answer = self.database.answer(work(raw)).await;
        self.unless_silent(answer)
    }

    fn unless_silent<T>(&mut self, answer: Option<Result<T>>) -> Result<T> {
        answer.unwrap_or_else(|| {
            drop(self.raw.take().map(PoolConnection::detach));
            Err(silent())
        })
    }

    async fn steps<'q>(&mut self, query: impl Execute<'q, Postgres> + 'q) -> Result<Vec<Step>> {
        let raw = self.raw.as_deref_mut().ok_or_else(silent)?;
        let answer = (self.database.answer(raw.fetch_many(query).try_collect())).await;
        self.unless_silent(answer)
    }

    async fn row<'q>(&mut self, query: impl Execute<'q, Postgres> + 'q) -> Result<Option<PgRow>> {
        let raw = self.raw.as_deref_mut().ok_or_else(silent)?;
        let answer = self.database.answer(raw.fetch_optional(query)).await;
        self.unless_silent(answer)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let (Some(mut raw), must_roll_back) = (self.raw.take(), self.in_transaction) else {
            return;
        };
        let database = self.database.clone();
        tokio::spawn(async move {
            if must_roll_back {
                let rolled_back = database.answer(raw.execute("ROLLBACK")).await;
                if !matches!(rolled_back, Some(Ok(_))) {
                    return drop(raw.detach());
                }
            }
            // The pool tests each connection that comes back. Cutting that short closes it.
            database.answer(raw.return_to_pool()).await;
        });
    }
}

fn silent() -> sqlx::Error {
    io::Error::new(io::ErrorKind::TimedOut, "it does not answer").into()
}

pub(crate) struct Transaction(Connection);

impl Transaction {
    pub(crate) async fn commit(self) -> Result<()> {
        self.end("COMMIT").await
    }

    pub(crate) async fn rollback(self) -> Result<()> {
        self.end("ROLLBACK").await
    }

    async fn end(mut self, statement: &'static str) -> Result<()> {
        self.0.run(move |raw| raw.execute(statement)).await?;
        self.0.in_transaction = false;
        Ok(())
    }
}

impl Deref for Transaction {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.0
    }
}

type Step = Either<PgQueryResult, PgRow>;

/// Rows are gathered first, so that a slow reader does not count as a silent server.
fn streamed<'e>(
    steps: impl Future<Output = Result<Vec<Step>>> + Send + 'e,
) -> BoxStream<'e, Result<Step>> {
    let steps = steps.map_ok(|steps| stream::iter(steps).map(Ok));
    steps.try_flatten_stream().boxed()
}

impl<'c> Executor<'c> for &'c mut Connection {
    type Database = Postgres;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, Result<Step>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        streamed(self.steps(query))
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, Result<Option<PgRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        Box::pin(self.row(query))
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [PgTypeInfo],
    ) -> BoxFuture<'e, Result<PgStatement>>
    where
        'c: 'e,
    {
        let parameters = parameters.to_vec();
        Box::pin(self.run(|raw| Box::pin(async move { raw.prepare_with(sql, &parameters).await })))
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, Result<Describe<Postgres>>>
    where
        'c: 'e,
    {
        Box::pin(self.run(|raw| raw.describe(sql)))
    }
}

impl<'p> Executor<'p> for &'_ Database {
    type Database = Postgres;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, Result<Step>>
    where
        'p: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        let database = self.clone();
        streamed(async move { database.acquire().await?.steps(query).await })
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, Result<Option<PgRow>>>
    where
        'p: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        let database = self.clone();
        Box::pin(async move { database.acquire().await?.row(query).await })
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [PgTypeInfo],
    ) -> BoxFuture<'e, Result<PgStatement>>
    where
        'p: 'e,
    {
        let database = self.clone();
        Box::pin(async move { (database.acquire().await?.prepare_with(sql, parameters)).await })
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, Result<Describe<Postgres>>>
    where
        'p: 'e,
    {
        let database = self.clone();
        Box::pin(async move { database.acquire().await?.describe(sql).await })
    }
}
