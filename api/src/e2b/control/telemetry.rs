//! A sandbox's metrics and logs.

use axum::Json;
use axum::extract::State;
use berth_model::Pairs;
use berth_scheduler::Scheduler;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::e2b::ApiError;
use crate::e2b::extract::{Key, Name, Query};

/// In Unix seconds for metrics, and in milliseconds for logs.
#[derive(Deserialize)]
pub(super) struct Period {
    start: Option<i64>,
    end: Option<i64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Metric {
    timestamp: DateTime<Utc>,
    timestamp_unix: i64,
    cpu_count: u32,
    cpu_used_pct: f32,
    mem_used: u64,
    mem_total: u64,
    mem_cache: u64,
    disk_used: u64,
    disk_total: u64,
}

pub(super) async fn metrics(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Name(id): Name,
    Query(period): Query<Period>,
) -> Result<Json<Vec<Metric>>, ApiError> {
    let period = period.start.unwrap_or(0)..=period.end.unwrap_or(i64::MAX);
    if period.is_empty() {
        return Err(ApiError::invalid("start must not be after end"));
    }
    let metrics = scheduler.metrics(&caller, &id).await?;
    let all = metrics.samples.iter().map(|sample| Metric {
        timestamp: time(sample.unix_ms),
        timestamp_unix: time(sample.unix_ms).timestamp(),
        cpu_count: metrics.resources.cpus,
        cpu_used_pct: sample.cpu_percent,
        mem_used: sample.memory_used_bytes,
        mem_total: metrics.resources.memory_bytes(),
        mem_cache: sample.memory_cached_bytes,
        disk_used: sample.disk_used_bytes,
        disk_total: metrics.resources.disk_bytes(),
    });
    let within = all.filter(|metric| period.contains(&metric.timestamp_unix));
    Ok(Json(within.collect()))
}

/// The same lines twice: older clients read `logs`, and newer ones `log_entries`.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Logs {
    logs: Vec<JsonLine>,
    log_entries: Vec<LogEntry>,
}

#[derive(Serialize)]
struct JsonLine {
    timestamp: DateTime<Utc>,
    line: String,
}

#[derive(Serialize)]
struct LogEntry {
    timestamp: DateTime<Utc>,
    level: String,
    message: String,
    fields: Pairs,
}

pub(super) async fn logs(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Name(id): Name,
    Query(period): Query<Period>,
) -> Result<Json<Logs>, ApiError> {
    let since = period.start.unwrap_or(0);
    let mut logs = Logs::default();
    for logged in scheduler.logs(&caller, &id, since).await? {
        let timestamp = time(logged.unix_ms);
        let (level, message) = (logged.level, logged.message);
        let line = json!({"timestamp": timestamp, "level": level, "message": message}).to_string();
        logs.logs.push(JsonLine { timestamp, line });
        logs.log_entries.push(LogEntry {
            timestamp,
            level,
            message,
            fields: Pairs::new(),
        });
    }
    Ok(Json(logs))
}

fn time(unix_ms: i64) -> DateTime<Utc> {
    DateTime::from_timestamp_millis(unix_ms).unwrap_or_default()
}
