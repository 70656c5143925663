//! Who is asking, and the credentials that prove it.

use std::fmt;

use crate::{Forbidden, Permission, Permissions, TeamId};

crate::word_enum! {
    /// A person's role, ordered from the least rights to the most.
    #[derive(PartialOrd, Ord)]
    Role, "role" {
        Viewer = "viewer",
        Member = "member",
        Approver = "approver",
        Administrator = "administrator",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    pub team: TeamId,
    /// `key:NAME` or `person:NAME`, as the audit trail shows it.
    pub actor: String,
    /// `None` for a program's key.
    pub person: Option<Role>,
    pub permissions: Permissions,
    /// What proved it. `None` where the installation itself acts for somebody.
    pub credential: Option<CredentialHash>,
}

impl Caller {
    /// A key with every scope.
    pub fn program(team: TeamId, name: &str) -> Self {
        Self {
            team,
            actor: format!("key:{name}"),
            person: None,
            permissions: Permissions::of_scopes(&Permission::ALL),
            credential: None,
        }
    }

    pub fn person(team: TeamId, name: &str, role: Role) -> Self {
        Self {
            team,
            actor: format!("person:{name}"),
            person: Some(role),
            permissions: Permissions::of_role(role),
            credential: None,
        }
    }

    /// An operator is also an administrator of every team.
    pub fn into_operator(self) -> Self {
        Self {
            person: Some(Role::Administrator),
            permissions: Permissions::all(),
            ..self
        }
    }

    /// `None` for a program.
    pub fn person_name(&self) -> Option<&str> {
        self.actor.strip_prefix("person:")
    }

    pub fn may(&self, permission: Permission) -> bool {
        self.permissions.contains(permission)
    }

    pub fn require(&self, permission: Permission) -> Result<(), Forbidden> {
        match permission.least_role() {
            _ if self.may(permission) => Ok(()),
            _ if self.person.is_none() && permission.is_scope() => {
                Err(Forbidden::Scope(permission))
            }
            Some(role) => Err(Forbidden::Role(role)),
            None => Err(Forbidden::Operator),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CredentialKind {
    ProgramKey,
    PersonToken,
    /// A person's too, but it works only as the console's cookie.
    Session,
    /// Proves nothing by itself. It is exchanged, once, for a token or a session.
    SignInCode,
}

/// All that is stored of a credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CredentialHash {
    pub kind: CredentialKind,
    pub bytes: [u8; 32],
}

impl CredentialKind {
    const ALL: [Self; 4] = [
        Self::ProgramKey,
        Self::PersonToken,
        Self::Session,
        Self::SignInCode,
    ];

    fn prefix(self) -> &'static str {
        match self {
            // Older E2B clients refuse any other form.
            Self::ProgramKey => "e2b_",
            Self::PersonToken => "berth_",
            Self::Session => "session_",
            Self::SignInCode => "code_",
        }
    }
}

/// A prefix and 40 hex digits. Only its hash is ever stored.
#[derive(Clone)]
pub struct Credential {
    kind: CredentialKind,
    text: String,
}

impl Credential {
    const RANDOM_BYTES: usize = 20;
    const HINT_CHARACTERS: usize = 4;

    pub fn random(kind: CredentialKind) -> Self {
        let digits = hex::encode(rand::random::<[u8; Self::RANDOM_BYTES]>());
        let text = format!("{}{digits}", kind.prefix());
        Self { kind, text }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (kind, digits) = CredentialKind::ALL
            .into_iter()
            .find_map(|kind| Some((kind, text.strip_prefix(kind.prefix())?)))?;
        hex::decode_to_slice(digits, &mut [0; Self::RANDOM_BYTES]).ok()?;
        let text = text.to_owned();
        Some(Self { kind, text })
    }

    pub fn kind(&self) -> CredentialKind {
        self.kind
    }

    /// A fast hash is enough, since 160 random bits cannot be guessed.
    pub fn hash(&self) -> CredentialHash {
        CredentialHash {
            kind: self.kind,
            bytes: blake3::hash(self.text.as_bytes()).into(),
        }
    }

    /// Too little to help a guess, and enough to tell a few credentials apart.
    pub fn hint(&self) -> &str {
        &self.text[self.text.len() - Self::HINT_CHARACTERS..]
    }

    pub fn reveal(self) -> String {
        self.text
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Credential({:?})", self.kind)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_keeps_its_kind_and_hash_and_stays_out_of_logs() {
        for kind in CredentialKind::ALL {
            let issued = Credential::random(kind);
            let text = issued.clone().reveal();
            let parsed = Credential::parse(&text).unwrap();
            assert_eq!((parsed.kind(), parsed.hash()), (kind, issued.hash()));
            assert!(!format!("{parsed:?}").contains(&text[8..]));
            assert!(Credential::parse(&text[..text.len() - 2]).is_none());
        }
    }
}
