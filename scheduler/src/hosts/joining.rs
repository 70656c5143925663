//! Join tokens, and the certificates that hosts get for them and then renew.

use std::ops::RangeInclusive;

use berth_model::audit::Event;
use berth_model::{Caller, HostId, JoinToken, Permission, limits};
use berth_proto::host::membership_server::Membership;
use berth_proto::host::{HostCertificate, JoinRequest};
use berth_proto::transport::Peer;
use berth_store::Joining;
use chrono::{DateTime, TimeDelta, Utc};
use serde_json::json;
use tonic::{Request, Response, Status};

use super::authority::public_key;
use crate::control::{MAX_HOST_NAME_BYTES, host_id};
use crate::{Error, ErrorKind, Scheduler, now};

const TOKEN_SECONDS: RangeInclusive<u32> = 1..=7 * 24 * 3600;
const DEFAULT_TOKEN_SECONDS: u32 = 3600;

impl Scheduler {
    /// Gives a token that lets one host join, and when it expires.
    pub async fn join_token(
        &self,
        caller: &Caller,
        valid_seconds: Option<u32>,
    ) -> Result<(String, DateTime<Utc>), Error> {
        self.require(caller, Permission::Operate).await?;
        let seconds = valid_seconds.unwrap_or(DEFAULT_TOKEN_SECONDS);
        limits::check_range("the seconds that a token is valid", seconds, TOKEN_SECONDS)?;
        self.require_fleet()?;
        let token = JoinToken::random(self.0.authorities.fleet_der().to_vec());
        let expires_at = now() + TimeDelta::seconds(seconds.into());
        let detail = json!({ "expires_at": expires_at });
        self.record_for_fleet(Event::new("host.token", &caller.actor, detail))
            .await?;
        let hash = JoinToken::hash(&token.secret);
        self.store()
            .add_join_token(&hash, &caller.actor, expires_at)
            .await?;
        Ok((token.reveal(), expires_at))
    }

    async fn join(&self, request: JoinRequest) -> Result<HostCertificate, Error> {
        let (host, key) = (host_id(&request.host)?, public_key(&request.public_key)?);
        limits::check_label("the host's name", &request.name, MAX_HOST_NAME_BYTES)?;
        let _turn = self.anonymous_turn().await?;
        let hash = JoinToken::hash(&request.secret);
        let joining = self
            .store()
            .join_host(&hash, host, &request.name, &request.public_key);
        let refusal = match joining.await? {
            Joining::Done(inviter) => {
                let detail = json!({ "host": host, "name": request.name, "token_from": inviter });
                self.record_for_fleet(Event::new("host.join", &format!("host:{host}"), detail))
                    .await?;
                return self
                    .0
                    .authorities
                    .certify(&Peer::Host(host.to_string()), &key);
            }
            Joining::BadToken => {
                "the join token is unknown, used or expired; `berth hosts token` prints a new one"
            }
            Joining::BadHost => {
                "this host was removed, or has lost its key; run `berth down`, and join from an empty data folder"
            }
        };
        Err(Error::new(ErrorKind::Denied, refusal))
    }

    pub(crate) async fn renew_certificate(&self, host: HostId) -> Result<HostCertificate, Error> {
        let Some(key) = self.store().host_key(host).await? else {
            return Err(self.refuse_stranger(host).await);
        };
        self.0
            .authorities
            .certify(&Peer::Host(host.to_string()), &public_key(&key)?)
    }

    /// For a host that holds a certificate, and that Postgres does not count as a member.
    pub(crate) async fn refuse_stranger(&self, host: HostId) -> Error {
        let unknown = "the fleet does not know this host; start it with a new join token";
        let known = self.refresh_fleet().await;
        let refusal = known
            .and_then(|()| self.0.fleet.refuse_if_removed(host))
            .err();
        refusal.unwrap_or_else(|| Error::new(ErrorKind::Unauthenticated, unknown))
    }
}

pub(crate) struct MembershipService(pub Scheduler);

#[tonic::async_trait]
impl Membership for MembershipService {
    async fn join(
        &self,
        request: Request<JoinRequest>,
    ) -> Result<Response<HostCertificate>, Status> {
        Ok(Response::new(self.0.join(request.into_inner()).await?))
    }
}
