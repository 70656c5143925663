//! Where a team is told of its sandboxes' lives.

use axum::extract::State;
use berth_model::webhook::{self, DeliveryState, EventKind};
use berth_scheduler::Scheduler;
use chrono::{DateTime, Utc};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::extract::{Auth, Json, Path, Query};
use super::{Page, PageQuery};
use crate::public::{Api, Result};

pub(super) fn routes() -> OpenApiRouter<Api> {
    OpenApiRouter::new()
        .routes(routes!(list_webhooks, add_webhook))
        .routes(routes!(remove_webhook))
        .routes(routes!(list_deliveries))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewWebhook {
    url: String,
    /// Of `sandbox.started`, `sandbox.paused`, `sandbox.resumed` and `sandbox.ended`. None means all.
    #[serde(default)]
    #[schema(value_type = Vec<String>)]
    events: Vec<EventKind>,
}

#[derive(Serialize, ToSchema)]
struct Webhook {
    id: String,
    url: String,
    #[schema(value_type = Vec<String>)]
    events: Vec<EventKind>,
    created_at: DateTime<Utc>,
    /// Verifies the deliveries. It is shown only when the webhook is added.
    #[serde(skip_serializing_if = "Option::is_none")]
    secret: Option<String>,
}

impl From<webhook::Webhook> for Webhook {
    fn from(webhook: webhook::Webhook) -> Self {
        Self {
            id: webhook.id.to_string(),
            url: webhook.url,
            events: webhook.events,
            created_at: webhook.created_at,
            secret: None,
        }
    }
}

#[derive(Serialize, ToSchema)]
struct WebhookDelivery {
    /// Sent as the header `webhook-id`, the same in every attempt.
    id: String,
    #[schema(value_type = String)]
    event: EventKind,
    sandbox: String,
    created_at: DateTime<Utc>,
    /// `pending`, `delivered` or `failed`.
    #[schema(value_type = String)]
    state: DeliveryState,
    attempts: u32,
    /// The status of the last answer, or why there was none.
    last_result: Option<String>,
}

impl From<webhook::Delivery> for WebhookDelivery {
    fn from(delivery: webhook::Delivery) -> Self {
        Self {
            id: delivery.id.to_string(),
            event: delivery.event,
            sandbox: delivery.sandbox,
            created_at: delivery.created_at,
            state: delivery.state,
            attempts: delivery.attempts,
            last_result: delivery.last_result,
        }
    }
}

/// List the team's webhooks, as an administrator
#[utoipa::path(
    get, path = "/webhooks",
    responses((status = OK, body = Page<Webhook>, description = "All of them"))
)]
async fn list_webhooks(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
) -> Result<Json<Page<Webhook>>> {
    Ok(Json(Page::whole(scheduler.webhooks(&caller).await?)))
}

/// Add a webhook, as an administrator
#[utoipa::path(
    post, path = "/webhooks", request_body = NewWebhook,
    responses((status = CREATED, body = Webhook, description = "The webhook, with its secret"))
)]
async fn add_webhook(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Json(new): Json<NewWebhook>,
) -> Result<(StatusCode, Json<Webhook>)> {
    let added = scheduler.add_webhook(&caller, &new.url, &new.events);
    let (webhook, secret) = added.await?;
    let view = Webhook {
        secret: Some(secret),
        ..webhook.into()
    };
    Ok((StatusCode::CREATED, Json(view)))
}

/// Remove a webhook, as an administrator
#[utoipa::path(
    delete, path = "/webhooks/{webhook}", params(("webhook" = String, Path)),
    responses((status = NO_CONTENT, description = "What was still pending is dropped"))
)]
async fn remove_webhook(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(webhook): Path<String>,
) -> Result<StatusCode> {
    scheduler.remove_webhook(&caller, &webhook).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List a webhook's deliveries, newest first, as an administrator
#[utoipa::path(
    get, path = "/webhooks/{webhook}/deliveries", params(("webhook" = String, Path), PageQuery),
    responses((status = OK, body = Page<WebhookDelivery>, description = "One page"))
)]
async fn list_deliveries(
    State(scheduler): State<Scheduler>,
    Auth(caller): Auth,
    Path(webhook): Path<String>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<WebhookDelivery>>> {
    let page = scheduler.deliveries(&caller, &webhook, page.into()).await?;
    Ok(Json(Page::new(page.items, page.next)))
}
