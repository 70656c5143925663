//! A scheduler with a Redis and a database schema of its own.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use berth_model::audit::Filter;
use berth_model::{Caller, Sandbox, SandboxFilter, SnapshotId, State};
use berth_proto::transport;
use berth_scheduler::{
    Bootstrap, Error, ErrorKind, FleetTerms, NewSandbox, PageRequest, PolicyChange, Scheduler,
    SchedulerConfig,
};
use berth_store::Store;
use berth_store::local::{LocalPostgres, LocalRedis};
use sqlx::{AssertSqlSafe, PgPool};
use tempfile::TempDir;
use tokio::sync::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::host::{Script, ScriptedHost};

const PATIENCE: Duration = Duration::from_secs(60);

struct Postgres {
    server: LocalPostgres,
    _sockets: TempDir,
}

/// One server for all the tests that run at a time. Its folder is kept, which saves `initdb`.
async fn postgres() -> Arc<Postgres> {
    static SHARED: Mutex<Weak<Postgres>> = Mutex::const_new(Weak::new());
    let mut shared = SHARED.lock().await;
    if let Some(running) = shared.upgrade() {
        return running;
    }
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("scheduler-postgres");
    let _sockets = tempfile::tempdir().unwrap();
    let server = LocalPostgres::start(&dir, _sockets.path()).await.unwrap();
    let started = Arc::new(Postgres { server, _sockets });
    *shared = Arc::downgrade(&started);
    started
}

pub struct Rig {
    pub scheduler: Scheduler,
    pub credentials: Bootstrap,
    /// The holder of the first team's key.
    pub caller: Caller,
    pub host: ScriptedHost,
    /// For what no operation shows or does.
    pub db: PgPool,
    pub redis: Option<LocalRedis>,
    /// For the next restart.
    pub config: SchedulerConfig,
    urls: Urls,
    running: DropGuard,
    dir: TempDir,
    _postgres: Arc<Postgres>,
}

struct Urls {
    postgres: String,
    redis: String,
}

impl Urls {
    async fn start_scheduler(&self, config: SchedulerConfig) -> (Scheduler, DropGuard) {
        let store = Store::connect(&self.postgres, &self.redis, "test")
            .await
            .unwrap();
        store.migrate().await.unwrap();
        let shutdown = CancellationToken::new();
        let scheduler = Scheduler::start(store, config, shutdown.clone()).await;
        (scheduler.unwrap(), shutdown.drop_guard())
    }
}

fn serve_control(scheduler: &Scheduler, dir: &Path) {
    let listener = transport::listen(&dir.join("control")).unwrap();
    let scheduler = scheduler.clone();
    tokio::spawn(async move { scheduler.serve_control(listener).await });
}

impl Rig {
    /// Has one host, which has reported once.
    pub async fn new() -> Self {
        static RIGS: AtomicU32 = AtomicU32::new(0);
        let schema = format!("rig_{}", RIGS.fetch_add(1, Ordering::Relaxed));
        let (postgres, dir) = (postgres().await, tempfile::tempdir().unwrap());
        let redis = LocalRedis::start(&dir.path().join("log"), &dir.path().join("run")).await;
        let redis = redis.unwrap();
        let urls = Urls {
            postgres: format!("{}&options[search_path]={schema}", postgres.server.url()),
            redis: redis.url().to_owned(),
        };
        let db = PgPool::connect(&urls.postgres).await.unwrap();
        let renew = format!("DROP SCHEMA IF EXISTS {schema} CASCADE; CREATE SCHEMA {schema}");
        sqlx::raw_sql(AssertSqlSafe(renew))
            .execute(&db)
            .await
            .unwrap();

        let config = SchedulerConfig::new([7; 32]);
        let (scheduler, running) = urls.start_scheduler(config.clone()).await;
        serve_control(&scheduler, dir.path());
        let credentials = scheduler.bootstrap(Bootstrap::default()).await.unwrap();
        let caller = scheduler.authenticate(&credentials.program_key).await;
        Self {
            host: ScriptedHost::start(dir.path()).await,
            caller: caller.unwrap(),
            redis: Some(redis),
            scheduler,
            credentials,
            db,
            config,
            urls,
            running,
            dir,
            _postgres: postgres,
        }
    }

    /// Has leases that no test waits out, and hosts that have room and can take snapshots.
    pub async fn fleet() -> Self {
        let mut rig = Self::new().await;
        rig.config.fleet = Some(FleetTerms {
            lease: Duration::from_secs(300),
            margin: Duration::from_secs(300),
            certificate_life: Duration::from_secs(3600),
        });
        rig.restart().await;
        let (store, image) = (rig.scheduler.store(), SnapshotId::random());
        store.begin_image(image, PATIENCE * 10).await.unwrap();
        *rig.host.script() = Script::roomy(Some(image));
        rig.host.report().await;
        rig
    }

    /// Another host like a fleet's first, but for `change`.
    pub async fn add_host_with(&self, change: impl FnOnce(&mut Script)) -> ScriptedHost {
        let host = self.add_host().await;
        *host.script() = Script::roomy(self.host.script().image);
        change(&mut host.script());
        host.report().await;
        host
    }

    pub async fn admin(&self) -> Caller {
        let token = &self.credentials.admin_token;
        self.scheduler.authenticate(token).await.unwrap()
    }

    pub async fn apply(&self, policy: &str) {
        let change = PolicyChange::Replace(policy.to_owned());
        let admin = self.admin().await;
        self.scheduler.change_policy(&admin, change).await.unwrap();
    }

    /// Each row of the first team's trail, as `KIND ACTOR OUTCOME`.
    pub async fn trail(&self) -> Vec<String> {
        let rows = self
            .scheduler
            .audit(&self.caller, Filter::default(), 1000, Duration::ZERO);
        let events = rows.await.unwrap().into_iter().map(|row| row.event);
        events
            .map(|event| [event.kind, event.actor, event.outcome].join(" "))
            .collect()
    }

    pub async fn add_host(&self) -> ScriptedHost {
        ScriptedHost::start(self.dir.path()).await
    }

    /// Another scheduler on the same databases, to which no host reports.
    pub async fn replica(&self) -> (Scheduler, DropGuard) {
        self.urls.start_scheduler(self.config.clone()).await
    }

    /// A replica that finds Postgres's socket in `folder`.
    pub async fn replica_through(&self, folder: &Path) -> (Scheduler, DropGuard) {
        let urls = Urls {
            postgres: format!("{}&host={}", self.urls.postgres, folder.display()),
            redis: self.urls.redis.clone(),
        };
        urls.start_scheduler(self.config.clone()).await
    }

    /// Replaces the scheduler by one that remembers nothing.
    pub async fn restart(&mut self) {
        (self.scheduler, self.running) = self.replica().await;
        serve_control(&self.scheduler, self.dir.path());
    }

    pub async fn restart_redis(&mut self) {
        let (log, run) = (self.dir.path().join("log"), self.dir.path().join("run"));
        self.redis = Some(LocalRedis::start(&log, &run).await.unwrap());
    }

    pub async fn create(&self, request: NewSandbox) -> Result<Sandbox, Error> {
        self.scheduler.create(&self.caller, request).await
    }

    pub async fn sandbox(&self) -> Sandbox {
        self.create(NewSandbox::default()).await.unwrap()
    }

    pub async fn get(&self, sandbox: &Sandbox) -> Result<Sandbox, Error> {
        self.scheduler.get(&self.caller, sandbox.id.as_str()).await
    }

    pub async fn kill(&self, id_or_name: &str) -> Result<(), Error> {
        self.scheduler.kill(&self.caller, id_or_name).await
    }

    pub async fn in_state(&self, state: State) -> Vec<Sandbox> {
        let filter = SandboxFilter {
            states: vec![state],
            ..SandboxFilter::default()
        };
        let page = self
            .scheduler
            .list(&self.caller, filter, PageRequest::default());
        page.await.unwrap().items
    }

    pub async fn rows(&self) -> i64 {
        let count = sqlx::query_scalar("SELECT count(*) FROM sandboxes");
        count.fetch_one(&self.db).await.unwrap()
    }

    pub async fn sql(&self, statement: &'static str) {
        sqlx::raw_sql(statement).execute(&self.db).await.unwrap();
    }

    /// Has the host report again and again, until `done`.
    pub async fn report_until(&self, what: &str, mut done: impl AsyncFnMut() -> bool) {
        until(what, async || {
            self.host.report().await;
            done().await
        })
        .await;
    }
}

pub fn named(name: &str) -> NewSandbox {
    NewSandbox {
        name: Some(name.to_owned()),
        ..NewSandbox::default()
    }
}

pub async fn until(what: &str, mut done: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !done().await {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = outcome.err().expect("the call should have failed");
    assert!(
        error.kind == kind && error.message.contains(words),
        "{error:?}"
    );
}
