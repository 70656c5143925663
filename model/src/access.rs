//! What a sandbox asks to reach and to use.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::limits::{LimitError, check_count, check_label, quoted, require};
use crate::policy::NetworkRequest;
use crate::secret;

pub const MAX_SECRETS: usize = 64;
pub const MAX_IDENTITY_TOKENS: usize = 16;
const MAX_AUDIENCE_BYTES: usize = 1024;

/// Stored as JSON, so a new field needs a default. It is encrypted, since header rules and a
/// proxy's password can be credentials.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Access {
    pub network: NetworkRequest,
    /// Variables that get the placeholder of the secret of the same name.
    pub secrets: Vec<String>,
    pub identity_tokens: BTreeMap<String, IdentityTokenSpec>,
    /// The MCP servers that it may call.
    pub mcp: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IdentityTokenSpec {
    pub audience: String,
    pub token_type: String,
}

impl Access {
    /// Every secret that it could use, in lower case.
    pub fn secret_names(&self) -> BTreeSet<String> {
        let in_headers = self.network.secret_names().into_iter();
        let in_headers = in_headers.map(|name| name.to_ascii_lowercase());
        let in_variables = self.secrets.iter().map(|name| name.to_ascii_lowercase());
        in_headers.chain(in_variables).collect()
    }

    /// The network request is the team policy's to judge.
    pub fn check(&self) -> Result<(), LimitError> {
        let names = self.secret_names();
        check_count(
            "the list of secrets",
            names.len().max(self.secrets.len()),
            MAX_SECRETS,
        )?;
        self.secrets
            .iter()
            .try_for_each(|name| secret::check_name(name))?;

        let tokens = &self.identity_tokens;
        check_count(
            "the list of identity tokens",
            tokens.len(),
            MAX_IDENTITY_TOKENS,
        )?;
        for (name, token) in tokens {
            let what = format!("the identity token {}", quoted(name));
            check_label(&what, name, secret::MAX_NAME_BYTES)?;
            check_label(
                &format!("the audience of {what}"),
                &token.audience,
                MAX_AUDIENCE_BYTES,
            )?;
            require(
                token.token_type == "JWT-SVID",
                &what,
                "must have the type JWT-SVID",
            )?;
        }
        for name in self.network.identity_token_names() {
            let what = format!("the identity token {}", quoted(&name));
            let declared = tokens.contains_key(&name);
            require(
                declared,
                &what,
                "is used in a header rule but was not declared at creation",
            )?;
        }
        Ok(())
    }
}
