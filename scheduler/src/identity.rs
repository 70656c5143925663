//! Identity tokens: short-lived JWTs that tell a service which sandbox is calling.

use std::time::Duration;

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use berth_model::Sandbox;
use berth_model::limits::quoted;
use berth_proto::host::IdentityTokenResponse;
use jsonwebtoken::jwk::{Jwk, JwkSet, PublicKeyUse, ThumbprintHash};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::json;

use crate::{Error, ErrorKind, Scheduler, now};

const LIFETIME: Duration = Duration::from_secs(300);
/// A verifier whose clock is this far behind ours still accepts a new token.
const CLOCK_SKEW: Duration = Duration::from_secs(30);
const ALGORITHM: Algorithm = Algorithm::ES256;

pub(crate) struct IdentityKey {
    private: EncodingKey,
    public: Jwk,
}

impl IdentityKey {
    pub(crate) fn generate() -> Result<Vec<u8>, Error> {
        let pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING);
        let document = pair
            .and_then(|pair| pair.to_pkcs8v1())
            .map_err(Error::internal)?;
        Ok(document.as_ref().to_vec())
    }

    pub(crate) fn from_pkcs8(document: &[u8]) -> Result<Self, Error> {
        let private = EncodingKey::from_ec_der(document);
        let mut public = Jwk::from_encoding_key(&private, ALGORITHM).map_err(Error::internal)?;
        let id = public
            .thumbprint(ThumbprintHash::SHA256)
            .map_err(Error::internal)?;
        public.common.key_id = Some(id);
        public.common.public_key_use = Some(PublicKeyUse::Signature);
        Ok(Self { private, public })
    }
}

impl Scheduler {
    /// The `iss` of identity tokens.
    pub fn public_url(&self) -> &str {
        &self.0.config.public_url
    }

    /// The public keys that verify identity tokens.
    pub fn identity_keys(&self) -> JwkSet {
        let keys = vec![self.0.keyring.identity.public.clone()];
        JwkSet { keys }
    }

    pub(crate) async fn issue_identity_token(
        &self,
        sandbox: &Sandbox,
        name: &str,
    ) -> Result<IdentityTokenResponse, Error> {
        let (access, _) = self.access_of(sandbox).await?;
        let spec = access.identity_tokens.get(name).ok_or_else(|| {
            let message = format!("the sandbox has no identity token {}", quoted(name));
            Error::new(ErrorKind::Denied, message)
        })?;
        let (key, issued) = (&self.0.keyring.identity, now());
        let expiry = (issued + LIFETIME).timestamp();
        let claims = json!({
            "iss": self.public_url(),
            "sub": format!("spiffe://berth/team/{}/sandbox/{}", sandbox.team, sandbox.id),
            "aud": spec.audience,
            "iat": issued.timestamp(),
            "nbf": (issued - CLOCK_SKEW).timestamp(),
            "exp": expiry,
            "jti": uuid::Uuid::new_v4(),
            "team": sandbox.team,
            "sandbox": sandbox.id,
            "template": sandbox.template,
            "created_by": sandbox.created_by,
        });
        let mut header = Header::new(ALGORITHM);
        header.kid.clone_from(&key.public.common.key_id);
        Ok(IdentityTokenResponse {
            token: jsonwebtoken::encode(&header, &claims, &key.private).map_err(Error::internal)?,
            expires_unix_ms: expiry * 1000,
        })
    }
}
