//! Listing sandboxes, and E2B's way of paging.

use axum::Json;
use axum::extract::State;
use axum::response::{AppendHeaders, IntoResponse, Response};
use berth_model::limits::quoted;
use berth_model::{Pairs, SandboxFilter};
use berth_scheduler::{PageRequest, Scheduler};
use chrono::{DateTime, Utc};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::view::Listed;
use crate::e2b::ApiError;
use crate::e2b::extract::{Key, Query};

const MAX_PAGE_ITEMS: u32 = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Paging {
    limit: Option<u32>,
    next_token: Option<String>,
}

impl Paging {
    pub fn request(self) -> Result<PageRequest, ApiError> {
        match self.limit.unwrap_or(MAX_PAGE_ITEMS) {
            limit @ 1..=MAX_PAGE_ITEMS => Ok(PageRequest {
                limit: Some(limit),
                token: self.next_token.filter(|token| !token.is_empty()),
            }),
            _ => Err(ApiError::invalid(format!(
                "limit must be from 1 to {MAX_PAGE_ITEMS}"
            ))),
        }
    }
}

pub(super) fn page(items: Vec<impl Serialize>, next: Option<String>) -> Response {
    let next = AppendHeaders(next.map(|token| ("x-next-token", token)));
    (next, Json(items)).into_response()
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Filter {
    metadata: Option<String>,
    template: Option<String>,
    started_after: Option<DateTime<Utc>>,
    order: Option<Order>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

pub(super) async fn list(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Query(filter): Query<Filter>,
    Query(parameters): Query<Vec<(String, String)>>,
    Query(paging): Query<Paging>,
) -> Result<Response, ApiError> {
    let filter = SandboxFilter {
        states: states(&parameters)?,
        metadata: metadata(&filter.metadata.unwrap_or_default())?,
        template: filter.template,
        started_after: filter.started_after,
        oldest_first: filter.order == Some(Order::Asc),
        search: None,
    };
    let found = scheduler.list(&caller, filter, paging.request()?).await?;
    let listed = found.items.iter().map(Listed::from).collect();
    Ok(page(listed, found.next))
}

/// Clients either repeat `state` or join its values with commas.
fn states(parameters: &[(String, String)]) -> Result<Vec<berth_model::State>, ApiError> {
    use berth_model::State::{Paused, Running};
    let lists = parameters.iter().filter(|(name, _)| name == "state");
    let mut states = Vec::new();
    for word in lists.flat_map(|(_, list)| list.split_terminator(',')) {
        states.push(match word {
            "running" => Running,
            "paused" => Paused,
            _ => {
                let message = format!("unknown state {}; use running or paused", quoted(word));
                return Err(ApiError::invalid(message));
            }
        });
    }
    if states.is_empty() {
        states = vec![Running, Paused];
    }
    Ok(states)
}

/// Clients percent-encode each key and value, and then encode the pairs as a query string.
fn metadata(filter: &str) -> Result<Pairs, ApiError> {
    let malformed = || ApiError::invalid("the metadata filter must be URL-encoded key=value pairs");
    let decode = |text: &str| {
        let once = percent_decode_str(&text.replace('+', " "))
            .decode_utf8()
            .ok()?
            .into_owned();
        Some(percent_decode_str(&once).decode_utf8().ok()?.into_owned())
    };
    let pair = |pair: &str| {
        let (key, value) = pair.split_once('=')?;
        Some((decode(key)?, decode(value)?))
    };
    let pairs = filter.split_terminator('&').map(pair);
    pairs.collect::<Option<_>>().ok_or_else(malformed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_metadata_filter_is_decoded_twice_after_splitting() {
        let pairs = metadata("a%2520b=x%2526y%253D%252B&plain=one+two&empty=").unwrap();
        let expected = [("a b", "x&y=+"), ("plain", "one two"), ("empty", "")];
        let expected = expected.map(|(key, value)| (key.to_owned(), value.to_owned()));
        assert_eq!(pairs, Pairs::from(expected));
        assert!(metadata("no-value").is_err());
        assert!(metadata("key=%25FF").is_err());
    }
}
