//! Finding templates, and their tags.

use std::collections::HashSet;

use axum::Json;
use axum::extract::State;
use berth_model::template::{BASE, Reference};
use berth_scheduler::Scheduler;
use berth_scheduler::builds::Tagged;
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::e2b::extract::{Key, Name, Payload};
use crate::e2b::{ApiError, ENVD_VERSION};

/// Clients require one, also of a snapshot that no build made.
fn build_id(tagged: &Tagged) -> Uuid {
    (tagged.build).map_or(tagged.version.snapshot.0, |build| build.0)
}

/// Each built template once, as its newest tag has it.
pub(super) async fn list(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
) -> Result<Json<Vec<Value>>, ApiError> {
    let (mut tags, mut seen) = (scheduler.templates(&caller).await?, HashSet::new());
    tags.retain(|tagged| tagged.build.is_some() && seen.insert(tagged.version.template_id.clone()));
    let describe = |tagged: &Tagged| {
        let (version, resources) = (&tagged.version, tagged.version.defaults.resources);
        json!({
            "templateID": version.template_id,
            "buildID": build_id(tagged),
            "buildStatus": "ready",
            "names": version.name.as_slice(),
            "aliases": version.name.as_slice(),
            "public": false,
            "cpuCount": resources.cpus,
            "memoryMB": resources.memory_mib,
            "diskSizeMB": resources.disk_mib,
            "envdVersion": ENVD_VERSION,
            "createdAt": version.created_at,
            "updatedAt": version.created_at,
            // Clients require these, and Berth does not keep them.
            "createdBy": null,
            "lastSpawnedAt": null,
            "spawnCount": 0,
            "buildCount": 0,
        })
    };
    Ok(Json(tags.iter().map(describe).collect()))
}

pub(super) async fn find(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Name(name): Name,
) -> Result<Json<Value>, ApiError> {
    if name.parse().is_ok_and(|name: Reference| name.is_base()) {
        return Ok(Json(json!({ "templateID": BASE, "public": true })));
    }
    let tags = scheduler.template_tags(&caller, &name).await?;
    let id = tags.first().map(|tagged| &tagged.version.template_id);
    Ok(Json(json!({ "templateID": id, "public": false })))
}

pub(super) async fn tags(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Name(name): Name,
) -> Result<Json<Vec<Value>>, ApiError> {
    let describe = |tagged: &Tagged| {
        let (tag, created_at) = (&tagged.version.tag, tagged.version.created_at);
        json!({ "tag": tag, "buildID": build_id(tagged), "createdAt": created_at })
    };
    let tags = scheduler.template_tags(&caller, &name).await?;
    Ok(Json(tags.iter().map(describe).collect()))
}

#[derive(Deserialize)]
pub(super) struct Visibility {
    public: Option<bool>,
}

/// Every template is private, so only that can be asked for.
pub(super) async fn publish(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Name(name): Name,
    Payload(Visibility { public }): Payload<Visibility>,
) -> Result<Json<Value>, ApiError> {
    let tags = scheduler.template_tags(&caller, &name).await?;
    if public == Some(true) {
        return Err(ApiError::unsupported("sharing templates between teams"));
    }
    let name = tags.first().and_then(|tagged| tagged.version.name.as_ref());
    Ok(Json(json!({ "names": name.as_slice() })))
}

#[derive(Deserialize)]
pub(super) struct TagRequest {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

pub(super) async fn tag(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Payload(TagRequest { target, tags }): Payload<TagRequest>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let (tagged, tags) = scheduler.tag_template(&caller, &target, &tags).await?;
    let answer = json!({ "tags": tags, "buildID": build_id(&tagged) });
    Ok((StatusCode::CREATED, Json(answer)))
}

pub(super) async fn untag(
    State(scheduler): State<Scheduler>,
    Key(caller): Key,
    Payload(TagRequest { target, tags }): Payload<TagRequest>,
) -> Result<StatusCode, ApiError> {
    scheduler.untag_template(&caller, &target, &tags).await?;
    Ok(StatusCode::NO_CONTENT)
}
