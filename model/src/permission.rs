//! What a caller may do. A person's permissions follow from a role, and a key's from its scopes.

use crate::Role;

crate::word_enum! {
    #[derive(PartialOrd, Ord)]
    Permission, "permission" {
        /// Seeing what the team has. Every credential may.
        Read = "read",
        /// Creating, changing and entering sandboxes.
        Sandboxes = "sandboxes",
        /// Building and removing templates, and naming and removing snapshots.
        Templates = "templates",
        /// Making and removing volumes, and reading and writing what they hold.
        Volumes = "volumes",
        Secrets = "secrets",
        /// Deciding held requests.
        Approve = "approve",
        /// A team's policy, pools, keys and people.
        Administer = "administer",
        /// What spans teams: hosts, quotas, and the teams themselves.
        Operate = "operate",
    }
}

impl Permission {
    pub const ALL: [Self; 8] = [
        Self::Read,
        Self::Sandboxes,
        Self::Templates,
        Self::Volumes,
        Self::Secrets,
        Self::Approve,
        Self::Administer,
        Self::Operate,
    ];

    /// `None` for what no role in a team gives.
    pub fn least_role(self) -> Option<Role> {
        match self {
            Self::Read => Some(Role::Viewer),
            Self::Sandboxes | Self::Templates | Self::Volumes | Self::Secrets => Some(Role::Member),
            Self::Approve => Some(Role::Approver),
            Self::Administer => Some(Role::Administrator),
            Self::Operate => None,
        }
    }

    /// Whether a key can have it. A key never does more than a member.
    pub fn is_scope(self) -> bool {
        Permissions::of_role(Role::Member).contains(self)
    }

    fn bit(self) -> u16 {
        1 << self as u16
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permissions(u16);

impl Permissions {
    pub fn all() -> Self {
        Self::those(|_| true)
    }

    pub fn of_role(role: Role) -> Self {
        Self::those(|permission| permission.least_role().is_some_and(|least| least <= role))
    }

    /// Whatever in `scopes` a key cannot have is left out.
    pub fn of_scopes(scopes: &[Permission]) -> Self {
        Self::those(|permission| {
            permission == Permission::Read || permission.is_scope() && scopes.contains(&permission)
        })
    }

    pub fn those(chosen: impl Fn(Permission) -> bool) -> Self {
        let chosen = Permission::ALL.into_iter().filter(|one| chosen(*one));
        Self(chosen.map(Permission::bit).sum())
    }

    pub fn contains(self, permission: Permission) -> bool {
        self.0 & permission.bit() != 0
    }

    pub fn covers(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub fn iter(self) -> impl Iterator<Item = Permission> {
        (Permission::ALL.into_iter()).filter(move |permission| self.contains(*permission))
    }
}

/// A caller lacks a permission. The message says who has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Forbidden {
    #[error("this key lacks the scope {0}; `berth key create --scope {0}` makes one that has it")]
    Scope(Permission),
    #[error("only a person with the role {0} can do this")]
    Role(Role),
    #[error("only an operator of the installation can do this")]
    Operator,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(permissions: Permissions) -> String {
        Vec::from_iter(permissions.iter().map(Permission::as_str)).join(" ")
    }

    #[test]
    fn each_role_adds_to_the_one_below_and_none_operates() {
        let member = "read sandboxes templates volumes secrets";
        for (role, expected) in [
            (Role::Viewer, "read".to_owned()),
            (Role::Member, member.to_owned()),
            (Role::Approver, format!("{member} approve")),
            (Role::Administrator, format!("{member} approve administer")),
        ] {
            assert_eq!(words(Permissions::of_role(role)), expected);
        }
    }

    #[test]
    fn a_key_always_reads_and_never_does_more_than_a_member() {
        assert_eq!(words(Permissions::of_scopes(&[])), "read");
        let volumes = Permissions::of_scopes(&[Permission::Volumes]);
        assert_eq!(words(volumes), "read volumes");
        let greedy = Permissions::of_scopes(&Permission::ALL);
        assert_eq!(greedy, Permissions::of_role(Role::Member));
        assert!(greedy.covers(volumes) && !volumes.covers(greedy));
    }
}
