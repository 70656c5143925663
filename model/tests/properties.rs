//! Properties of whole histories and of whole policies. Those of one step are beside their code.
//!
//! `.cargo/config.toml` sets the seed of these and of every other property test.

use std::collections::BTreeSet;

use berth_model::policy::{
    Action, Endpoint, NetworkRequest, OrganisationPolicy, SandboxPolicy, TeamPolicy,
};
use berth_model::{Event, Lifecycle, State, Wanted};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

/// An event, given the generation that its sender believes in.
type Message = fn(u64) -> Event;

/// Most are about the current generation, and some are late.
fn history() -> impl Strategy<Value = Vec<(Message, u64)>> {
    let ordinary: Vec<Message> = vec![
        Event::Started,
        Event::Moved,
        Event::ResumeRequested,
        |of| Event::Paused(of, Wanted::Paused),
        |of| Event::Paused(of, Wanted::Running),
        |of| Event::ResumeFailed(of, Wanted::Paused),
        |of| Event::ResumeFailed(of, Wanted::Running),
    ];
    let last: Vec<Message> = vec![Event::Stopped, |_| Event::KillRequested];
    let message = prop_oneof![30 => select(ordinary), 1 => select(last)];
    prop::collection::vec((message, select(vec![0, 0, 0, 1, 2])), 0..60)
}

fn states(history: Vec<(Message, u64)>) -> Vec<Lifecycle> {
    let step = |now: &mut Lifecycle, (message, lateness): (Message, u64)| {
        let event = message(now.generation.saturating_sub(lateness));
        *now = now.apply(event).unwrap_or(*now);
        Some(*now)
    };
    history.into_iter().scan(Lifecycle::NEW, step).collect()
}

fn hosts() -> impl Strategy<Value = String> {
    r"(\*|(\*\.)?[ab]\.test|192\.0\.2\.[01](/31)?)(:22|:443|:\*)?"
}

fn rule(actions: &'static [&'static str]) -> impl Strategy<Value = String> {
    let narrowing = select(vec!["", "methods = ['POST'],", "path = '/a/**',"]);
    (hosts(), narrowing, select(actions)).prop_map(|(host, narrowing, action)| {
        format!("{{ host = '{host}', {narrowing} action = '{action}' }},")
    })
}

fn rules() -> impl Strategy<Value = String> {
    prop::collection::vec(rule(&["allow", "ask", "deny"]), 0..4).prop_map(|rules| rules.concat())
}

/// An endpoint, a method and a path.
fn request() -> impl Strategy<Value = (Endpoint, String, String)> {
    let endpoint = r"(([ab]\.){1,2}test|192\.0\.2\.[012]):(22|443)";
    let endpoint = endpoint.prop_map(|text| text.parse().expect("a valid endpoint"));
    (endpoint, "GET|POST", r"(/(a|b|\.\.|%61)){1,3}")
}

fn team(rules: &str) -> TeamPolicy {
    let file = format!("egress = {{ default = ['*'], rules = [{rules}] }}");
    TeamPolicy::parse(&file).expect("a valid policy")
}

fn on_host(team: &TeamPolicy) -> SandboxPolicy {
    team.for_sandbox(&NetworkRequest::default(), &[])
}

#[test]
fn property_tests_are_seeded() {
    assert_ne!(ProptestConfig::default().rng_seed, RngSeed::Random);
}

proptest! {
    #[test]
    fn a_generation_that_lost_its_right_to_run_never_gets_it_back(history in history()) {
        let (mut fenced, mut permitted) = (BTreeSet::new(), Some(Lifecycle::NEW.generation));
        for state in states(history) {
            let now = Vec::from_iter((0..=state.generation + 1).filter(|each| state.permits(*each)));
            prop_assert!(now.len() <= 1);
            fenced.extend(permitted.filter(|earlier| !now.contains(earlier)));
            permitted = now.first().copied();
            prop_assert!(permitted.is_none_or(|generation| !fenced.contains(&generation)));
        }
    }

    #[test]
    fn a_sandbox_that_has_not_ended_can_always_be_made_to_run(history in history()) {
        for mut state in states(history).into_iter().filter(|each| each.state() != State::Ended) {
            for message in [Event::ResumeRequested, Event::Started] {
                state = state.apply(message(state.generation)).unwrap_or(state);
            }
            prop_assert_eq!((state.observed, state.wanted), (State::Running, Wanted::Running));
        }
    }

    #[test]
    fn an_organisation_can_only_tighten_a_team(
        team_rules in rules(),
        own_rules in rules(),
        ceiling in prop::collection::vec(hosts(), 1..4),
        (endpoint, method, path) in request(),
    ) {
        let file = format!("egress = {{ ceiling = {ceiling:?}, rules = [{own_rules}] }}");
        let capped = team(&team_rules).capped_by(OrganisationPolicy::parse(&file).unwrap());
        let decide = |team| on_host(&team).decide_request(&endpoint, &method, &path).action;
        prop_assert!(decide(capped) >= decide(team(&team_rules)));
    }

    #[test]
    fn a_denial_ahead_of_the_rules_lets_nothing_new_through(
        rules in rules(),
        denial in rule(&["deny"]),
        (endpoint, method, path) in request(),
    ) {
        let [before, after] = [&rules, &format!("{denial}{rules}")].map(|rules| {
            on_host(&team(rules)).decide_request(&endpoint, &method, &path).action
        });
        prop_assert!(after >= before);
    }

    #[test]
    fn what_may_be_sent_unread_would_be_allowed_if_it_were_read(
        rules in rules(),
        (endpoint, method, path) in request(),
    ) {
        let policy = on_host(&team(&rules));
        if policy.decide_unopened(&endpoint).action == Action::Allow {
            prop_assert_eq!(policy.decide_request(&endpoint, &method, &path).action, Action::Allow);
            prop_assert!(policy.may_look_up(&endpoint.host));
        }
    }
}
