//! Signed file URLs. A signature is a hash over the request and the sandbox's access token.
//!
//! A URL on the shared origin names no sandbox, so its sandbox is the one whose token gives the
//! same hash. Anybody can ask for that search, so its size and rate are bounded.

use std::num::NonZeroU32;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use berth_scheduler::{Route, Scheduler};
use chrono::Utc;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use http::StatusCode;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::ApiConfig;
use crate::e2b::ApiError;

const MAX_SEARCHED_SANDBOXES: u32 = 1000;
const SEARCHES_PER_SECOND: NonZeroU32 = NonZeroU32::new(50).unwrap();

/// What a URL claims to allow, and its proof.
pub(crate) struct Signed {
    /// The hash up to where the token goes.
    request: Sha256,
    expiration: Option<i64>,
    digest: [u8; 32],
}

impl Signed {
    pub fn parse(
        signature: &str,
        path: &str,
        operation: &str,
        user: &str,
        expiration: Option<i64>,
    ) -> Result<Self, ApiError> {
        if expiration.is_some_and(|expiration| expiration < Utc::now().timestamp()) {
            return Err(ApiError::unauthorized("signature is already expired"));
        }
        // A user with a colon would let one signed text stand for two different requests.
        let encoded = signature
            .strip_prefix("v1_")
            .filter(|_| !user.contains(':'));
        // A `+` that was not escaped arrives as a space.
        let digest = encoded.and_then(|text| STANDARD_NO_PAD.decode(text.replace(' ', "+")).ok());
        let digest = digest.and_then(|bytes| bytes.try_into().ok());
        Ok(Self {
            request: Sha256::new_with_prefix(format!("{path}:{operation}:{user}:")),
            expiration,
            digest: digest.ok_or_else(invalid)?,
        })
    }

    pub fn verify(&self, route: Route) -> Result<Route, ApiError> {
        let made_here = self.made_with(&route.tokens.access);
        made_here.then_some(route).ok_or_else(invalid)
    }

    pub fn made_with(&self, token: &str) -> bool {
        let mut hash = self.request.clone().chain_update(token);
        if let Some(expiration) = self.expiration {
            hash.update(format!(":{expiration}"));
        }
        hash.finalize().as_slice().ct_eq(&self.digest).into()
    }
}

pub(super) struct Signatures {
    /// `None` when URLs can name their sandbox, and so must.
    searches: Option<DefaultDirectRateLimiter>,
}

impl Signatures {
    pub fn new(config: &ApiConfig) -> Self {
        let limiter = || RateLimiter::direct(Quota::per_second(SEARCHES_PER_SECOND));
        let searches = config.sandbox_domain.is_none().then(limiter);
        Self { searches }
    }

    pub async fn search(&self, scheduler: &Scheduler, signed: &Signed) -> Result<Route, ApiError> {
        self.admit_search()?;
        let mut routes = scheduler
            .running_routes(MAX_SEARCHED_SANDBOXES)
            .await?
            .into_iter();
        let found = routes.find(|route| signed.made_with(&route.tokens.access));
        found.ok_or_else(|| ApiError::unauthorized("invalid signature, or its sandbox has ended"))
    }

    fn admit_search(&self) -> Result<(), ApiError> {
        let Some(searches) = &self.searches else {
            return Err(ApiError::invalid(
                "this server has a sandbox domain, so a signed URL must name its sandbox; \
                 unset E2B_SANDBOX_URL",
            ));
        };
        searches.check().map_err(|_| {
            let message = format!("over {SEARCHES_PER_SECOND} signed URLs a second; try again");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).worth_retrying()
        })
    }
}

fn invalid() -> ApiError {
    ApiError::unauthorized("invalid signature")
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAR_OFF: i64 = 4_000_000_000;

    fn sign(text: &str) -> String {
        format!("v1_{}", STANDARD_NO_PAD.encode(Sha256::digest(text)))
    }

    #[test]
    fn a_signature_holds_for_its_own_request_and_token_alone() {
        let signature = sign(&format!("/a:read:user:token:{FAR_OFF}"));
        let holds = |path, operation, user, expiration, token| {
            let signed = Signed::parse(&signature, path, operation, user, expiration);
            signed.is_ok_and(|signed| signed.made_with(token))
        };
        assert!(holds("/a", "read", "user", Some(FAR_OFF), "token"));
        assert!(!holds("/b", "read", "user", Some(FAR_OFF), "token"));
        assert!(!holds("/a", "write", "user", Some(FAR_OFF), "token"));
        assert!(!holds("/a", "read", "root", Some(FAR_OFF), "token"));
        assert!(!holds("/a", "read", "user", None, "token"));
        assert!(!holds("/a", "read", "user", Some(FAR_OFF), "other"));
    }

    #[test]
    fn a_path_with_colons_cannot_turn_a_read_into_a_write() {
        let signature = sign("/a:write:x:read:user:token");
        assert!(Signed::parse(&signature, "/a", "write", "x:read:user", None).is_err());
    }

    #[test]
    fn searches_are_limited_in_rate_and_off_with_a_sandbox_domain() {
        let shared = Signatures::new(&ApiConfig::default());
        let refusal = (0..100_000).find_map(|_| shared.admit_search().err());
        assert_eq!(refusal.unwrap().status, StatusCode::TOO_MANY_REQUESTS);

        let sandbox_domain = Some("sandboxes.example.test".to_owned());
        let config = ApiConfig {
            sandbox_domain,
            ..ApiConfig::default()
        };
        let refusal = Signatures::new(&config).admit_search();
        assert_eq!(refusal.unwrap_err().status, StatusCode::BAD_REQUEST);
    }
}
