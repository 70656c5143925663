//! Walks every route of every front end with no key, with another team's, and with too weak a one.
//!
//! The routes come from the running server. Each must have a line in `rules.txt`.

mod call;
mod routes;
mod rule;
mod world;

use berth_model::Permission;

use self::call::Header;
use self::rule::{Rule, Who};
use self::world::{Actor, TEAM, World};

/// The calls to one route, and what was wrong with their answers.
struct Visit<'a> {
    world: &'a World,
    method: &'static str,
    who: Who,
    target: String,
    body: String,
    names_an_object: bool,
    /// What another team was told of that object.
    absence: Option<String>,
    calls: usize,
    faults: Vec<String>,
}

#[tokio::test]
async fn every_route_refuses_whom_its_rule_leaves_out() {
    let (world, rules) = (World::start().await, rule::all());
    let routes = routes::discover(&world).await;
    let (mut faults, mut calls) = (Vec::new(), 0);
    for (method, path) in &routes {
        let Some(rule) = rules.iter().find(|rule| rule.covers(method, path)) else {
            faults.push(format!("{method} {path} has no line in rules.txt"));
            continue;
        };
        let mut visit = Visit::new(&world, method, rule);
        visit.walk().await;
        calls += visit.calls;
        faults.extend((visit.faults.iter()).map(|fault| format!("{method} {path}: {fault}")));
    }
    for rule in &rules {
        if !routes
            .iter()
            .any(|(method, path)| rule.covers(method, path))
        {
            faults.push(format!("{} {} is not a route", rule.method, rule.target));
        }
    }
    println!("{calls} calls to {} routes", routes.len());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert_eq!(world.sandbox.read("dir/file").await.unwrap(), "private");
}

impl<'a> Visit<'a> {
    fn new(world: &'a World, method: &'static str, rule: &Rule) -> Self {
        let ((target, in_target), (body, in_body)) =
            (world.fill(rule.target), world.fill(&rule.body));
        Self {
            world,
            method,
            who: rule.who,
            target,
            body,
            names_an_object: in_target || in_body,
            absence: None,
            calls: 0,
            faults: Vec::new(),
        }
    }

    async fn walk(&mut self) {
        if self.who == Who::Public {
            return;
        }
        self.without_a_key().await;
        if self.who == Who::Token {
            return self.with_anything_but_the_token().await;
        }
        self.with_too_little().await;
        self.as_another_team().await;
        if self.only_reads() {
            self.with_just_enough().await;
        }
    }

    fn admits(&self, actor: &Actor) -> bool {
        match self.who {
            Who::Holder(permission) => actor.permissions.contains(permission),
            _ => actor.is_person,
        }
    }

    fn only_reads(&self) -> bool {
        self.method == "GET" || self.who == Who::Holder(Permission::Read)
    }

    async fn expect(
        &mut self,
        who: &str,
        headers: &[Header],
        right: impl Fn(u16) -> bool,
    ) -> String {
        let answer = self
            .world
            .call(self.method, &self.target, &self.body, headers);
        let answer = answer.await;
        self.calls += 1;
        if !right(answer.status) {
            let start = String::from_iter(answer.body.chars().take(200));
            (self.faults).push(format!("{who} got {} {start}", answer.status));
        }
        answer.body
    }

    fn expect_none_of<'s>(
        &mut self,
        who: &str,
        body: &str,
        hidden: impl Iterator<Item = &'s String>,
    ) {
        let shown = hidden.filter(|text| body.contains(*text));
        (self.faults).extend(shown.map(|text| format!("{who} was shown {text}")));
    }

    async fn without_a_key(&mut self) {
        let unauthenticated = |status| status == 401;
        self.expect("nobody", &[], unauthenticated).await;
        let unknown = [("authorization", format!("Bearer e2b_{}", "0".repeat(40)))];
        self.expect("an unknown key", &unknown, unauthenticated)
            .await;
        if !self.target.starts_with("/berth/v1/") {
            let session = &self.world.session;
            self.expect("a session", session, unauthenticated).await;
        }
    }

    async fn with_anything_but_the_token(&mut self) {
        let refused = |status| matches!(status, 401 | 403 | 404);
        let world = self.world;
        for token in &world.wrong_tokens {
            self.expect("a wrong token", std::slice::from_ref(token), refused)
                .await;
        }
        for actor in [world.strangers.last(), world.owners.first()]
            .into_iter()
            .flatten()
        {
            self.expect(&actor.name, &actor.headers(), refused).await;
        }
    }

    async fn with_too_little(&mut self) {
        for actor in &self.world.owners {
            if !self.admits(actor) {
                self.expect(&actor.name, &actor.headers(), |status| status == 403)
                    .await;
            }
        }
    }

    /// With its strongest key and its strongest person.
    async fn as_another_team(&mut self) {
        let world = self.world;
        let strongest = |is_person| {
            let actors = world
                .strangers
                .iter()
                .filter(|actor| actor.is_person == is_person);
            actors
                .max_by_key(|actor| actor.permissions.iter().count())
                .unwrap()
        };
        for actor in [strongest(false), strongest(true)] {
            let (name, mut headers, admitted) = (&actor.name, actor.headers(), self.admits(actor));
            if self.names_an_object {
                let hidden = |status| status == 404 || status == 403 && !admitted;
                self.absence = Some(self.expect(name, &headers, hidden).await);
            } else if self.only_reads() {
                let body = self.expect(name, &headers, |status| status != 500).await;
                self.expect_none_of(name, &body, world.objects.values());
            }
            headers.push(("berth-team", TEAM.to_owned()));
            let name = format!("{name}, naming the team,");
            self.expect(&name, &headers, |status| status == 404).await;
        }
    }

    /// Shows that the others' 404 was not for want of the object, and that looking gives no way in.
    async fn with_just_enough(&mut self) {
        let world = self.world;
        let admitted = world.owners.iter().filter(|actor| self.admits(actor));
        let Some(actor) = admitted.min_by_key(|actor| actor.permissions.iter().count()) else {
            return;
        };
        let served = |status| !matches!(status, 401 | 403 | 500);
        let body = self.expect(&actor.name, &actor.headers(), served).await;
        if self.absence.as_ref() == Some(&body) {
            self.faults.push(format!("its own team is told {body}"));
        }
        if self.who == Who::Holder(Permission::Read) {
            self.expect_none_of(&actor.name, &body, world.object_tokens.iter());
        }
    }
}
