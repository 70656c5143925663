//! The `[oidc]` table of the configuration.

use std::num::NonZeroU16;

use berth_model::tenancy::GroupMapping;
use serde::Deserialize;

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OidcSettings {
    /// Without it, nobody signs in through a provider.
    pub issuer: Option<String>,
    pub client_id: String,
    /// `None` for a public client.
    pub client_secret: Option<String>,
    /// `None` asks for the name and, where the provider offers it, for `groups`.
    pub scopes: Option<Vec<String>>,
    pub name_claim: String,
    /// For a provider that sends no `email_verified`, and lets nobody choose their own address.
    pub trust_unverified_email: bool,
    pub groups_claim: String,
    /// A change of groups takes effect at the next sign-in, so within this time.
    pub session_hours: NonZeroU16,
    pub operator_groups: Vec<String>,
    pub groups: Vec<GroupMapping>,
}

impl OidcSettings {
    /// Whoever first shows a name gets the roles that were given to it by hand.
    pub(super) fn needs_verified_email(&self) -> bool {
        self.name_claim == "email" && !self.trust_unverified_email
    }
}

impl Default for OidcSettings {
    fn default() -> Self {
        Self {
            issuer: None,
            client_id: String::new(),
            client_secret: None,
            scopes: None,
            name_claim: "email".to_owned(),
            trust_unverified_email: false,
            groups_claim: "groups".to_owned(),
            session_hours: const { NonZeroU16::new(12).expect("not zero") },
            operator_groups: Vec::new(),
            groups: Vec::new(),
        }
    }
}
