//! Log lines on standard error, each with the ID of the request that caused it.

use std::fmt;
use std::io::{self, IsTerminal};

use chrono::{SecondsFormat, Utc};
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::{Format, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::{LogFormat, REQUEST_LOG, RequestId, span};

const DEFAULT_FILTER: &str = "warn,berth=info";

pub(crate) fn install(format: LogFormat, log_requests: bool) {
    let wanted = std::env::var("BERTH_LOG").ok();
    let wanted = wanted.filter(|filter| !filter.is_empty() && EnvFilter::try_new(filter).is_ok());
    let wanted = wanted.as_deref().unwrap_or(DEFAULT_FILTER);
    let requests = if log_requests { "info" } else { "off" };
    let is_terminal = io::stderr().is_terminal();
    tracing_subscriber::fmt()
        .with_env_filter(format!("{wanted},{REQUEST_LOG}={requests}"))
        .with_ansi(is_terminal)
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .event_format(match format {
            LogFormat::Text => Line::Text(Format::default().with_ansi(is_terminal)),
            LogFormat::Json => Line::Json,
        })
        .init();
}

enum Line {
    Text(Format),
    Json,
}

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        match (self, RequestId::current()) {
            (Self::Json, _) => writeln!(writer, "{}", as_json(event)),
            (Self::Text(format), None) => format.format_event(context, writer, event),
            (Self::Text(format), Some(id)) => {
                let mut line = String::new();
                format.format_event(context, Writer::new(&mut line), event)?;
                writeln!(writer, "{} request_id={id}", line.trim_end())
            }
        }
    }
}

fn as_json(event: &Event<'_>) -> Value {
    let mut fields = Fields::default();
    event.record(&mut fields);
    let time = Utc::now().to_rfc3339_opts(SecondsFormat::Micros, true);
    fields.put("time", time);
    fields.put("level", event.metadata().level().as_str());
    fields.put("target", event.metadata().target());
    if let Some(id) = RequestId::current() {
        fields.put("request_id", id.to_string());
    }
    if let Some(id) = span::current_trace_id() {
        fields.put("trace_id", id.to_string());
    }
    fields.0.into()
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    fn put(&mut self, name: &str, value: impl Into<Value>) {
        self.0.insert(name.to_owned(), value.into());
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.put(field.name(), format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.put(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.put(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.put(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.put(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.put(field.name(), value);
    }
}
