//! Requests that an `ask` rule holds until a person decides.
//!
//! The gateway keeps the request itself, and sends it only on the answer to its one `Ask` call. So
//! nothing is sent twice, and nothing after that call has gone.

mod webhook;

use std::time::Duration;

use berth_model::approval::{
    self, Approval, ApprovalId, ApprovalState, HeldRequest, Ruling, Scope,
};
use berth_model::limits::{self, quoted};
use berth_model::{Caller, Sandbox};
use berth_proto::host::{AskRequest, AskResponse, Verdict};
use berth_store::{Wakeup, approval_event};
use serde_json::json;
use tokio::sync::broadcast::Receiver;
use tokio_util::sync::CancellationToken;

pub use self::webhook::Webhook;
use crate::{Error, ErrorKind, Page, PageRequest, Scheduler, now};

const MAX_WAITING_PER_SANDBOX: u32 = 32;
/// How often a held request is renewed, and looked at in case a wake-up was lost.
const RENEW_EVERY: Duration = Duration::from_secs(1);
const MAX_TEXT_BYTES: usize = 64 << 10;

impl Scheduler {
    /// Those that wait, the oldest first.
    pub async fn approvals(
        &self,
        caller: &Caller,
        page: PageRequest,
    ) -> Result<Page<Approval>, Error> {
        let limit = page.checked_limit()?;
        let after = page
            .token
            .filter(|token| !token.is_empty())
            .map(|token| token.parse());
        let after = after
            .transpose()
            .map_err(|_| Error::invalid("the page token is not one that a listing gave"))?;
        let waiting = self
            .store()
            .waiting_approvals(caller.team, after, limit + 1)
            .await?;
        Ok(Page::of(waiting, limit, |last| last.id.to_string()))
    }

    /// In any state, for as long as its sandbox is remembered.
    pub async fn approval(&self, caller: &Caller, id: &str) -> Result<Approval, Error> {
        let found = match id.parse() {
            Ok(id) => self.store().approval(caller.team, id).await?,
            Err(_) => None,
        };
        let absent = || format!("the approval {} was not found", quoted(id));
        found.ok_or_else(|| Error::new(ErrorKind::NotFound, absent()))
    }

    pub async fn decide(
        &self,
        caller: &Caller,
        id: &str,
        ruling: Ruling,
    ) -> Result<Approval, Error> {
        let approval = self.approval(caller, id).await?;
        let starter_may = self
            .team_policy(caller.team)
            .await?
            .approvals
            .starter_may_approve;
        let entitled = approval::check_decider(caller, &approval.started_by, ruling, starter_may)
            .map_err(|refusal| Error::new(ErrorKind::Denied, refusal.to_string()));
        let detail = json!({ "approval": approval.id, "sandbox": approval.sandbox });
        self.record_refusal(caller, "approval.attempt", detail, entitled)
            .await?;

        let (state, scope) = match ruling {
            Ruling::Approve(scope) => (ApprovalState::Approved, scope),
            Ruling::Deny => (ApprovalState::Denied, Scope::Once),
        };
        let settled = self
            .store()
            .settle_approval(&approval, state, scope, Some(&caller.actor))
            .await?;
        for approval in &settled {
            self.store().wake(Wakeup::Approval(approval.id)).await;
        }
        if let Some(decided) = settled.into_iter().find(|other| other.id == approval.id) {
            return Ok(decided);
        }
        let why = match self.approval(caller, id).await?.state {
            ApprovalState::Approved => "was already approved",
            ApprovalState::Denied => "was already denied",
            ApprovalState::Withdrawn => "was withdrawn, since its client has gone",
            ApprovalState::Expired | ApprovalState::Waiting => "has expired",
        };
        Err(Error::new(
            ErrorKind::Conflict,
            format!("the request {why}"),
        ))
    }

    /// Dropping this future withdraws the request.
    pub(crate) async fn ask(
        &self,
        sandbox: Sandbox,
        request: AskRequest,
    ) -> Result<AskResponse, Error> {
        self.ask_about(sandbox, held_request(request)?).await
    }

    /// Like [`Self::ask`], for what the control plane holds itself.
    pub(crate) async fn ask_about(
        &self,
        sandbox: Sandbox,
        request: HeldRequest,
    ) -> Result<AskResponse, Error> {
        let timeout = self
            .team_policy(sandbox.team)
            .await?
            .approvals
            .timeout_seconds;
        let approval = Approval {
            id: ApprovalId(uuid::Uuid::now_v7()),
            team: sandbox.team,
            sandbox: sandbox.id,
            started_by: sandbox.created_by,
            request,
            created_at: now(),
            expires_at: now() + Duration::from_secs(timeout),
            state: ApprovalState::Waiting,
            scope: Scope::Once,
            decided_by: None,
        };
        let store = self.store();
        let standing =
            store.standing_approval(approval.team, &approval.sandbox, &approval.request.rule);
        if let Some(standing) = standing.await? {
            let covered = Approval {
                request: approval.request,
                ..standing
            };
            store
                .record(covered.team, &approval_event(&covered))
                .await?;
            return Ok(answer(covered.id, covered.state));
        }

        let hung_up = CancellationToken::new();
        let _hang_up_on_drop = hung_up.clone().drop_guard();
        // Not an operation: those are few and short, and creates would have to wait for these.
        let holding = tokio::spawn(self.clone().hold(approval, hung_up));
        holding.await.map_err(Error::internal)?
    }

    async fn hold(
        self,
        approval: Approval,
        hung_up: CancellationToken,
    ) -> Result<AskResponse, Error> {
        let store = self.store();
        let mut wakeups = store.wakeups();
        if !store
            .insert_approval(&approval, MAX_WAITING_PER_SANDBOX)
            .await?
        {
            let message = format!(
                "{MAX_WAITING_PER_SANDBOX} requests of this sandbox already wait for approval"
            );
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        self.announce(&approval);
        loop {
            let left = (approval.expires_at - now()).to_std().unwrap_or_default();
            let end = tokio::select! {
                () = hung_up.cancelled() => Some(ApprovalState::Withdrawn),
                () = self.0.shutdown.cancelled() => Some(ApprovalState::Withdrawn),
                () = tokio::time::sleep(left) => Some(ApprovalState::Expired),
                () = tokio::time::sleep(RENEW_EVERY) => None,
                () = woken(&mut wakeups, approval.id) => None,
            };
            if let Some(end) = end {
                // This does nothing if a person was just in time, and then their word stands.
                store
                    .settle_approval(&approval, end, Scope::Once, None)
                    .await?;
            }
            match store.keep_holding(&approval).await {
                Ok(Some(ApprovalState::Waiting)) => {}
                Ok(state) => {
                    return Ok(answer(
                        approval.id,
                        state.unwrap_or(ApprovalState::Withdrawn),
                    ));
                }
                Err(error) if error.is_transient() && end.is_none() => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

async fn woken(wakeups: &mut Receiver<Wakeup>, id: ApprovalId) {
    while wakeups
        .recv()
        .await
        .is_ok_and(|wakeup| wakeup != Wakeup::Approval(id))
    {}
}

fn answer(id: ApprovalId, state: ApprovalState) -> AskResponse {
    let verdict = match state {
        ApprovalState::Approved => Verdict::Approved,
        ApprovalState::Denied => Verdict::Denied,
        ApprovalState::Waiting | ApprovalState::Expired | ApprovalState::Withdrawn => {
            Verdict::Expired
        }
    };
    AskResponse {
        approval: id.to_string(),
        verdict: verdict.into(),
    }
}

/// A request that cannot be shown as it is cannot be approved.
fn held_request(request: AskRequest) -> Result<HeldRequest, Error> {
    let headers = request
        .headers
        .iter()
        .flat_map(|header| [&header.name, &header.value]);
    for text in [&request.method, &request.url, &request.rule]
        .into_iter()
        .chain(headers)
    {
        limits::check_text("a part of the held request", text, MAX_TEXT_BYTES)?;
    }
    let headers = request.headers.into_iter();
    Ok(HeldRequest {
        rule: request.rule,
        method: request.method,
        url: request.url,
        headers: headers.map(|header| (header.name, header.value)).collect(),
        body_start: request.body_start.into(),
        body_continues: request.body_continues,
    })
}
