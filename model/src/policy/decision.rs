//! What policy makes of a request, and whose policy said so.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::{Action, Rule};

crate::word_enum! {
    /// Whose ceiling and rules a request is held against. It must pass both.
    Layer, "layer" {
        Organisation = "organisation",
        Team = "team",
    }
}

impl Layer {
    pub(super) const ALL: [Self; 2] = [Self::Organisation, Self::Team];

    /// Who can change its policy.
    pub(super) fn keeper(self) -> &'static str {
        match self {
            Self::Organisation => "an operator",
            Self::Team => "an administrator",
        }
    }

    pub(super) fn apply_command(self) -> &'static str {
        match self {
            Self::Organisation => "`berth policy apply --organisation`",
            Self::Team => "`berth policy apply`",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    pub action: Action,
    /// The rule that decided, if one did.
    pub rule: Option<String>,
    /// Why, and for a refusal how to allow it.
    pub reason: String,
}

impl Decision {
    pub(super) fn new(action: Action, reason: String) -> Self {
        let rule = None;
        Self {
            action,
            rule,
            reason,
        }
    }

    pub(super) fn by_rule(layer: Layer, index: usize, rule: &Rule) -> Self {
        Self::by(layer, index, rule.action, rule)
    }

    pub(super) fn by(layer: Layer, index: usize, action: Action, rule: &dyn Display) -> Self {
        let effect = match action {
            Action::Allow => "lets it pass".to_owned(),
            Action::Ask => "holds it until a person approves".to_owned(),
            Action::Deny => {
                let (keeper, command) = (layer.keeper(), layer.apply_command());
                format!("forbids it; {keeper} can change that with {command}")
            }
        };
        let number = index + 1;
        Self {
            action,
            rule: Some(rule.to_string()),
            reason: format!("rule {number} of the {layer}'s policy ({rule}) {effect}"),
        }
    }

    /// The stricter of the two. If both ask it names both rules, so that an approval for the
    /// sandbox's life under one of them does not carry a request past the other.
    pub(super) fn and(self, other: Self) -> Self {
        match (&self.rule, &other.rule) {
            _ if other.action > self.action => other,
            (Some(own), Some(others))
                if self.action == Action::Ask && other.action == Action::Ask && own != others =>
            {
                let rule = Some(format!("{own} and {others}"));
                Self { rule, ..self }
            }
            _ => self,
        }
    }
}
