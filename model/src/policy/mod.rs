//! What a sandbox may do and reach, as pure functions.
//!
//! An [`OrganisationPolicy`], a [`TeamPolicy`] and a sandbox's own [`NetworkRequest`] combine into a
//! [`SandboxPolicy`], which travels to the host and makes every decision. Whatever a person typed is
//! made canonical when it is parsed, so that two spellings of one thing cannot be decided differently.

/// Stores a type as its `Display` text. The error arises inside the visitor, where a TOML parser
/// still knows the value's position.
macro_rules! serde_as_text {
    ($name:ident, $expected:literal) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                struct Text;
                impl serde::de::Visitor<'_> for Text {
                    type Value = $name;

                    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                        formatter.write_str($expected)
                    }

                    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<$name, E> {
                        text.parse().map_err(E::custom)
                    }
                }
                deserializer.deserialize_str(Text)
            }
        }
    };
}

mod address;
mod command;
mod decision;
mod edit;
mod host;
mod organisation;
mod path;
mod preset;
mod request;
mod rule;
mod sandbox;
mod team;
mod template;
#[cfg(test)]
mod tests;
mod tool;

pub use address::{AddressGuard, ClosedAddress};
pub use command::CommandRefused;
pub use decision::{Decision, Layer};
pub use edit::{allow_host, deny_host};
pub use host::{Endpoint, Host, HostPattern, PatternError};
pub use organisation::{DEFAULT_ORGANISATION_POLICY_TEXT, OrganisationPolicy};
pub use path::PathPattern;
pub use preset::{Entry, Preset};
pub use request::{
    EgressProxy, NetworkRequest, NetworkRule, ProxyTls, RequestError, Transform,
    header_may_hold_secret,
};
pub use rule::{Action, Method, Rule};
pub use sandbox::{HeaderRule, SandboxPolicy};
pub use team::{
    ApprovalRules, AuditRules, DEFAULT_POLICY_TEXT, EgressRules, PolicyError, SandboxRules,
    TeamPolicy,
};
pub use template::{HeaderTemplate, Piece};
