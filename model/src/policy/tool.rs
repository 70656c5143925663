//! Rules for MCP tools. The first that matches wins; a rule never gives a sandbox a server.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

use super::{Action, Decision, Layer, PatternError, TeamPolicy};
use crate::mcp::{MAX_TOOL_NAME_BYTES, is_tool_letter};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct McpRules {
    rules: Vec<ToolRule>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
struct ToolRule {
    server: NamePattern,
    #[serde(default = "NamePattern::any")]
    tool: NamePattern,
    action: Action,
}

/// A name in which `*` stands for any text.
#[derive(Clone, Debug, PartialEq, Eq)]
struct NamePattern(String);

impl NamePattern {
    fn any() -> Self {
        Self("*".to_owned())
    }

    fn matches(&self, name: &str, ignore_case: bool) -> bool {
        match ignore_case {
            true => fits(&self.0.to_ascii_lowercase(), &name.to_ascii_lowercase()),
            false => fits(&self.0, name),
        }
    }
}

fn fits(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(start);
    let inner = inner.and_then(|rest| rest.strip_suffix(end));
    let find_parts = |inner| {
        let mut parts = middle.split('*');
        parts.try_fold(inner, |rest: &str, part| Some(rest.split_once(part)?.1))
    };
    inner.and_then(find_parts).is_some()
}

impl FromStr for NamePattern {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        let pattern = text.trim();
        let known = |letter| letter == '*' || is_tool_letter(letter);
        if !(1..=MAX_TOOL_NAME_BYTES).contains(&pattern.len()) || !pattern.chars().all(known) {
            let problem = "is not one name, in which `*` may stand for any text";
            return Err(PatternError::new(text, problem));
        }
        Ok(Self(pattern.to_owned()))
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

serde_as_text!(NamePattern, "a name, or a pattern such as \"write_*\"");

impl ToolRule {
    fn matches(&self, server: &str, tool: &str) -> bool {
        // Some servers ignore a tool's case, so a restriction does too. An exception does not.
        let ignore_case = self.action != Action::Allow;
        self.server.matches(server, true) && self.tool.matches(tool, ignore_case)
    }
}

/// Names the rule by its content, so that an approval follows it when the file is reordered.
impl fmt::Display for ToolRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (action, server, tool) = (self.action, &self.server, &self.tool);
        write!(formatter, "{action} tool {tool} of {server}")
    }
}

impl TeamPolicy {
    /// For a server that the sandbox was given.
    pub fn decide_tool(&self, server: &str, tool: &str) -> Decision {
        let decide = |layer| {
            let McpRules { rules } = match layer {
                Layer::Organisation => &self.organisation_mcp,
                Layer::Team => &self.mcp,
            };
            let mut rules = rules.iter().enumerate();
            let (index, rule) = rules.find(|(_, rule)| rule.matches(server, tool))?;
            Some(Decision::by(layer, index, rule.action, rule))
        };
        let decisions = Layer::ALL.into_iter().filter_map(decide);
        let unruled = || Decision::new(Action::Allow, "no rule concerns it".to_owned());
        decisions.reduce(Decision::and).unwrap_or_else(unruled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::OrganisationPolicy;

    fn rules(rules: &[(&str, &str, &str)]) -> String {
        let rule = |(server, tool, action): &(&str, &str, &str)| {
            format!("[[mcp.rules]]\nserver = '{server}'\ntool = '{tool}'\naction = '{action}'\n")
        };
        rules.iter().map(rule).collect()
    }

    #[test]
    fn a_star_is_any_text_and_nothing_else_is_special() {
        for (pattern, name, expected) in [
            ("*", "a", true),
            ("git_*", "git_", true),
            ("*_file", "write_file", true),
            ("a*b*c", "a-c-b-c", true),
            ("a*b*c", "ac", false),
            ("ab*ba", "aba", false),
            ("a.b", "a-b", false),
            ("write", "write_file", false),
        ] {
            assert_eq!(fits(pattern, name), expected, "{pattern} {name}");
        }
    }

    #[test]
    fn the_first_rule_decides_and_only_an_exception_minds_case() {
        let text = rules(&[("Files", "read_*", "allow"), ("files", "*", "deny")]);
        let policy = TeamPolicy::parse(&text).unwrap();
        let action = |server, tool| policy.decide_tool(server, tool).action;
        assert_eq!(action("files", "read_file"), Action::Allow);
        assert_eq!(action("files", "READ_file"), Action::Deny);
        assert_eq!(action("git", "git_commit"), Action::Allow);
    }

    #[test]
    fn a_team_cannot_undo_the_organisation_and_two_questions_are_both_named() {
        let caps = rules(&[("*", "drop", "deny"), ("*", "push", "ask")]);
        let own = rules(&[("db", "*", "allow"), ("git", "*", "ask")]);
        let caps = OrganisationPolicy::parse(&caps).unwrap();
        let policy = TeamPolicy::parse(&own).unwrap().capped_by(caps);
        assert_eq!(policy.decide_tool("db", "DROP").action, Action::Deny);
        assert_eq!(
            policy.decide_tool("git", "push").rule.unwrap(),
            "ask tool push of * and ask tool * of git"
        );
    }

    #[test]
    fn a_list_in_place_of_a_name_is_refused_with_its_line() {
        let error = TeamPolicy::parse(&rules(&[("git", "push, pull", "deny")])).unwrap_err();
        assert_eq!(error.line, Some(3), "{error}");
    }
}
