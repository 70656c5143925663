//! Checking an ID token, and reading who it is about.

use berth_model::tenancy::person_name;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation};
use serde_json::Value;

use super::{OidcSettings, refused};
use crate::Error;

pub(super) struct Expected<'a> {
    pub issuer: &'a str,
    pub client_id: &'a str,
    pub nonce: &'a str,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Person {
    pub subject: String,
    pub name: String,
    pub groups: Vec<String>,
}

/// Gives the claims of a token that one of `keys` signed, for this client and this sign-in.
pub(super) fn verify(token: &str, keys: &[Jwk], expected: &Expected) -> Result<Value, Error> {
    let invalid =
        |cause: &dyn std::fmt::Display| refused(format!("its ID token is invalid: {cause}"));
    let header = jsonwebtoken::decode_header(token).map_err(|error| invalid(&error))?;
    let mut validation = Validation::new(header.alg);
    validation.set_issuer(&[expected.issuer]);
    validation.set_audience(&[expected.client_id]);
    validation.set_required_spec_claims(&["iss", "sub", "aud", "exp"]);
    validation.validate_nbf = true;

    let candidates = keys
        .iter()
        .filter(|key| header.kid.is_none() || key.common.key_id == header.kid)
        .filter(|key| key.common.public_key_use != Some(PublicKeyUse::Encryption))
        .filter_map(|key| DecodingKey::from_jwk(key).ok())
        // Anybody can read the provider's keys, so one that also signs would prove nothing.
        .filter(|key| key.family() != AlgorithmFamily::Hmac);
    let attempts = candidates.map(|key| jsonwebtoken::decode::<Value>(token, &key, &validation));
    let outcome = attempts.reduce(|earlier, later| earlier.or(later));
    let outcome = outcome.ok_or_else(|| invalid(&"the provider has no such key"))?;
    let claims = outcome.map_err(|error| invalid(&error))?.claims;

    if claims["nonce"] != expected.nonce {
        return Err(invalid(&"it is from another sign-in"));
    }
    if (claims.get("azp")).is_some_and(|party| party != expected.client_id) {
        return Err(invalid(&"it was issued to another client"));
    }
    Ok(claims)
}

/// `name` may be a path such as `realm_access.roles`.
pub(super) fn claim<'a>(claims: &'a Value, name: &str) -> Option<&'a Value> {
    let nested = || name.split('.').try_fold(claims, Value::get);
    claims.get(name).or_else(nested)
}

pub(super) fn person(claims: &Value, settings: &OidcSettings) -> Result<Person, Error> {
    let text = |name: &str| {
        let text = claim(claims, name).and_then(Value::as_str);
        let text = text.filter(|text| !text.is_empty() && !text.contains('\0'));
        text.ok_or_else(|| refused(format!("it sent no {name:?} claim")))
    };
    // Some providers send it as text.
    let verified = &claims["email_verified"];
    if settings.needs_verified_email() && *verified != true && verified != "true" {
        return Err(refused(
            "it does not say that your email address is verified",
        ));
    }
    let groups = match claim(claims, &settings.groups_claim) {
        Some(Value::Array(groups)) => groups.as_slice(),
        one => one.map(std::slice::from_ref).unwrap_or_default(),
    };
    Ok(Person {
        subject: format!("{} {}", text("iss")?, text("sub")?),
        name: person_name(text(&settings.name_claim)?)?,
        groups: (groups.iter().filter_map(Value::as_str).map(str::to_owned)).collect(),
    })
}

#[cfg(test)]
mod tests {
    use jsonwebtoken::{Algorithm, EncodingKey, Header};
    use serde_json::json;

    use super::*;
    use crate::identity::IdentityKey;

    const EXPECTED: Expected = Expected {
        issuer: "https://id.test",
        client_id: "berth",
        nonce: "once",
    };

    fn claims(changes: Value) -> Value {
        let mut claims = json!({
            "iss": EXPECTED.issuer,
            "aud": EXPECTED.client_id,
            "nonce": EXPECTED.nonce,
            "sub": "7",
            "exp": crate::now().timestamp() + 600,
            "email": "Ada@example.test",
            "email_verified": true,
        });
        let changes = changes.as_object().unwrap().clone();
        claims.as_object_mut().unwrap().extend(changes);
        claims
    }

    #[test]
    fn only_the_providers_token_for_this_client_and_sign_in_passes() {
        let fresh = || EncodingKey::from_ec_der(&IdentityKey::generate().unwrap());
        let (key, other_key) = (fresh(), fresh());
        let shared = json!({ "kty": "oct", "k": "A".repeat(43) });
        let keys = [
            Jwk::from_encoding_key(&key, Algorithm::ES256).unwrap(),
            serde_json::from_value(shared).unwrap(),
        ];
        let passes = |algorithm, key: &EncodingKey, changes| {
            let token = jsonwebtoken::encode(&Header::new(algorithm), &claims(changes), key);
            verify(&token.unwrap(), &keys, &EXPECTED).is_ok()
        };
        assert!(passes(Algorithm::ES256, &key, json!({})));
        assert!(!passes(Algorithm::ES256, &other_key, json!({})));
        let shared = EncodingKey::from_secret(&[0; 32]).unwrap();
        assert!(!passes(Algorithm::HS256, &shared, json!({})));
        for changes in [
            json!({ "iss": "https://other.test" }),
            json!({ "aud": "other" }),
            json!({ "aud": null }),
            json!({ "azp": "other" }),
            json!({ "nonce": "twice" }),
            json!({ "nonce": null }),
            json!({ "exp": 1 }),
        ] {
            let shown = changes.to_string();
            assert!(!passes(Algorithm::ES256, &key, changes), "{shown}");
        }
    }

    #[test]
    fn groups_are_read_as_providers_write_them() {
        for (groups_claim, changes) in [
            ("groups", json!({ "groups": ["web", 7] })),
            ("groups", json!({ "groups": "web" })),
            ("realm.roles", json!({ "realm": { "roles": ["web"] } })),
            ("https://a.test/g", json!({ "https://a.test/g": ["web"] })),
        ] {
            let settings = OidcSettings {
                groups_claim: groups_claim.to_owned(),
                ..OidcSettings::default()
            };
            let expected = Person {
                subject: "https://id.test 7".into(),
                name: "ada@example.test".into(),
                groups: vec!["web".into()],
            };
            assert_eq!(person(&claims(changes), &settings), Ok(expected));
        }
    }

    #[test]
    fn an_address_that_is_missing_or_unverified_names_nobody() {
        for changes in [
            json!({ "email": null }),
            json!({ "email_verified": null }),
            json!({ "email_verified": false }),
            json!({ "email_verified": "false" }),
        ] {
            assert!(person(&claims(changes), &OidcSettings::default()).is_err());
        }
    }
}
