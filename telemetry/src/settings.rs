//! The `[telemetry]` table of the operator's configuration.

use std::net::SocketAddr;

use serde::Deserialize;
use url::Url;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub(crate) log_format: LogFormat,
    pub(crate) log_requests: bool,
    pub(crate) metrics_listen: Option<SocketAddr>,
    pub(crate) otlp_endpoint: Option<Endpoint>,
    pub(crate) trace_ratio: Ratio,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Where spans are posted.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Endpoint(pub Url);

impl TryFrom<String> for Endpoint {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const TRACES: &str = "/v1/traces";
        let mut url = Url::parse(&text)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or("expected an OTLP/HTTP receiver, such as http://127.0.0.1:4318")?;
        let base = url.path().trim_end_matches('/').trim_end_matches(TRACES);
        url.set_path(&format!("{base}{TRACES}"));
        Ok(Self(url))
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub(crate) struct Ratio(pub f64);

impl Default for Ratio {
    fn default() -> Self {
        Self(1.0)
    }
}

impl TryFrom<f64> for Ratio {
    type Error = &'static str;

    fn try_from(ratio: f64) -> Result<Self, Self::Error> {
        let valid = (0.0..=1.0).contains(&ratio).then_some(Self(ratio));
        valid.ok_or("expected a number from 0 to 1")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_may_be_given_with_or_without_its_path() {
        for (given, posted_to) in [
            ("http://otel.test:4318", "http://otel.test:4318/v1/traces"),
            ("https://otel.test/a/", "https://otel.test/a/v1/traces"),
            ("http://otel.test/v1/traces", "http://otel.test/v1/traces"),
        ] {
            let endpoint = Endpoint::try_from(given.to_owned()).unwrap();
            assert_eq!(endpoint.0.as_str(), posted_to);
        }
        for wrong in ["", "otel.test:4318", "grpc://otel.test:4317"] {
            assert!(Endpoint::try_from(wrong.to_owned()).is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_ratio_is_no_percentage() {
        for wrong in [-0.1, 10.0, f64::NAN] {
            assert!(Ratio::try_from(wrong).is_err(), "{wrong}");
        }
    }
}
