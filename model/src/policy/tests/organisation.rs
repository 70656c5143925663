//! A team's policy under the organisation's.

use crate::Isolation;
use crate::policy::{
    Action, DEFAULT_ORGANISATION_POLICY_TEXT, NetworkRequest, OrganisationPolicy, RequestError,
    SandboxPolicy, TeamPolicy,
};

const OPEN: &str = "[egress]\ndefault = ['*']\n";

fn capped(team: &str, organisation: &str) -> TeamPolicy {
    let caps = OrganisationPolicy::parse(organisation).unwrap();
    TeamPolicy::parse(team).unwrap().capped_by(caps)
}

fn enforced(team: &str, organisation: &str) -> SandboxPolicy {
    let policy = capped(team, organisation).for_sandbox(&NetworkRequest::default(), &[]);
    SandboxPolicy::from_json(&serde_json::to_string(&policy).unwrap()).unwrap()
}

fn rule(host: &str, action: &str) -> String {
    format!("[[egress.rules]]\nhost = '{host}'\npath = '/a/**'\naction = '{action}'\n")
}

#[test]
fn the_built_in_one_caps_nothing() {
    let team = "[egress]\nmax_connections = 8000\n[sandbox]\ncommands = ['git']";
    let plain = TeamPolicy::parse(team).unwrap();
    assert_eq!(capped(team, DEFAULT_ORGANISATION_POLICY_TEXT), plain);
}

#[test]
fn no_team_reaches_above_its_ceiling() {
    let ceiling = "[egress]\nceiling = ['*.corp.test']";
    let policy = enforced(OPEN, ceiling);
    let inside = policy.check("GET", "git.corp.test").unwrap();
    assert_eq!(inside.action, Action::Allow);
    for url in ["example.test", "git.corp.test:22", "8.8.8.8"] {
        let decision = policy.check("GET", url).unwrap();
        assert_eq!(decision.action, Action::Deny);
        assert!(decision.reason.contains("organisation's egress ceiling"));
    }
    assert!(!policy.may_look_up(&"example.test".parse().unwrap()));
    assert!(!policy.is_unrestricted());

    let asking = NetworkRequest {
        allow_out: vec!["example.test".into()],
        ..NetworkRequest::default()
    };
    let resolving = NetworkRequest {
        dns_servers: vec!["8.8.8.8".into()],
        ..NetworkRequest::default()
    };
    let team = capped(OPEN, ceiling);
    for request in [&asking, &resolving] {
        let refusal = team.admit(request, &[]).unwrap_err();
        assert!(matches!(refusal, RequestError::AboveCeiling(..)));
        assert!(refusal.to_string().contains("organisation"));
    }
    assert!(team.for_sandbox(&resolving, &[]).dns_servers().is_empty());
}

#[test]
fn of_two_rules_the_stricter_decides() {
    let actions = [Action::Allow, Action::Ask, Action::Deny];
    for own in actions {
        for cap in actions {
            let team = format!("{OPEN}{}", rule("api.test", own.as_str()));
            let policy = enforced(&team, &rule("api.test", cap.as_str()));
            let action = |url| policy.check("GET", url).unwrap().action;
            assert_eq!(action("https://api.test/a/1"), own.max(cap));
            assert_eq!(action("https://api.test/b"), Action::Allow);
        }
    }
}

#[test]
fn an_approval_under_one_rule_does_not_stand_for_the_other() {
    let team = format!("{OPEN}{}", rule("api.test", "ask"));
    let cap = "[[egress.rules]]\nhost = 'api.test'\naction = 'ask'";
    let policy = enforced(&team, cap);
    let named = |url| policy.check("GET", url).unwrap().rule.unwrap();
    assert_eq!(named("api.test/b"), "ask api.test");
    assert_eq!(named("api.test/a/1"), "ask api.test and ask api.test/a/**");
}

#[test]
fn a_team_cannot_open_a_way_round_its_rules() {
    let team = "[egress]\ndefault = ['*', '8.8.8.8']";
    let policy = enforced(team, &rule("*.bank.test", "deny"));
    for url in ["ssh://www.bank.test", "8.8.8.8"] {
        assert_eq!(policy.check("GET", url).unwrap().action, Action::Deny);
    }
    assert!(policy.opens_tls(&"www.bank.test:443".parse().unwrap()));
}

#[test]
fn of_two_settings_the_stricter_holds() {
    let lax = "[sandbox]\nmax_lifetime_seconds = 600\ncommands = ['git', 'ls', 'curl']";
    let strict = "[sandbox]\nmax_lifetime_seconds = 60\nroot = false\n\
                  min_isolation = 'firecracker'\ncommands = ['/bin/ls', 'git', 'make']\n\
                  [approvals]\nstarter_may_approve = false";
    for (team, organisation) in [(lax, strict), (strict, lax)] {
        let policy = capped(team, organisation);
        assert_eq!(policy.sandbox.max_lifetime_seconds, Some(60));
        assert_eq!(policy.sandbox.min_isolation, Isolation::Firecracker);
        assert!(!policy.approvals.starter_may_approve);
        let policy = enforced(team, organisation);
        assert!(policy.root_denied());
        let allowed = ["git", "/bin/ls", "ls", "curl", "make"]
            .map(|program| policy.allows_command(program, &[]).is_ok());
        assert_eq!(allowed, [true, true, false, false, false]);
    }
}

#[test]
fn what_only_a_team_can_set_is_refused_with_its_line() {
    let error = OrganisationPolicy::parse("\u{feff}[egress]\r\ndefault = ['*']").unwrap_err();
    assert!(error.to_string().starts_with("line 2: unknown field"));
}
