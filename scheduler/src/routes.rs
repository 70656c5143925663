//! Finding the way to a running sandbox: from memory, then Redis, then Postgres.
//!
//! A stale route is harmless, since a host refuses a generation that it does not run.

use std::time::Duration;

use berth_model::{Caller, Ingress, Permission, Sandbox, SandboxId, State};
use berth_store::{StoredRoute, Wakeup};

use crate::cache::Ticket;
use crate::{Error, ErrorKind, Route, Scheduler, Tokens};

pub(crate) const ROUTE_CACHE_TIME: Duration = Duration::from_secs(2);

impl Scheduler {
    /// The route to one of the caller's own sandboxes.
    pub async fn access(&self, caller: &Caller, id_or_name: &str) -> Result<Route, Error> {
        self.require(caller, Permission::Sandboxes).await?;
        if let Ok(id) = id_or_name.parse()
            && let Some(route) = self.known_route(&id).await
            && route.team == caller.team
        {
            return Ok(route);
        }
        let ticket = self.0.routes.ticket();
        let sandbox = self.find(caller, id_or_name).await?;
        self.remember_route(ticket, &self.wake_on_traffic(sandbox).await?)
    }

    /// For traffic that carries a sandbox's token in place of a key. The caller checks the token.
    pub async fn route(&self, id: &SandboxId) -> Result<Route, Error> {
        self.route_or_wake(id, |_, _| false).await
    }

    /// Like [`Self::route`], but traffic that is `welcome` wakes a sandbox that asked for it.
    pub async fn route_or_wake(
        &self,
        id: &SandboxId,
        welcome: impl FnOnce(&Tokens, &Ingress) -> bool,
    ) -> Result<Route, Error> {
        if let Some(route) = self.known_route(id).await {
            return Ok(route);
        }
        let turn = self.anonymous_turn().await?;
        if let Some(route) = self.0.routes.get(id) {
            return Ok(route);
        }
        let ticket = self.0.routes.ticket();
        let sandbox = self.store().sandbox_of_any_team(id).await?;
        drop(turn);
        let mut sandbox = sandbox.ok_or_else(|| Error::no_sandbox(id.as_str()))?;
        if welcome(&self.tokens(id), &sandbox.settings.ingress) {
            sandbox = self.wake_on_traffic(sandbox).await?;
        }
        self.remember_route(ticket, &sandbox)
    }

    /// Of every team, the newest first.
    pub async fn running_routes(&self, limit: u32) -> Result<Vec<Route>, Error> {
        let _turn = self.anonymous_turn().await?;
        let sandboxes = self.store().running_sandboxes(limit).await?;
        let route = |sandbox: &Sandbox| self.with_tokens(&sandbox.id, stored(sandbox));
        Ok(sandboxes.iter().map(route).collect())
    }

    /// Makes a call to a sandbox's host, and once more if the route had gone stale.
    pub(crate) async fn along<T, F>(
        &self,
        route: &Route,
        call: impl Fn(Route) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let fresh = match call(route.clone()).await {
            Err(error) => self.follow(route, error).await?,
            done => return done,
        };
        match call(fresh).await {
            Err(error) => Err(self.explain(route.team, &route.sandbox, error).await),
            done => done,
        }
    }

    /// If a call failed because the sandbox now runs elsewhere, gives the way there. Otherwise it
    /// gives the best reason for the failure.
    pub(crate) async fn follow(&self, stale: &Route, error: Error) -> Result<Route, Error> {
        if error.kind != ErrorKind::Gone {
            return Err(error);
        }
        self.withdraw_route(&stale.sandbox).await;
        // Without Postgres there is no telling an end from a pause or a move.
        let Some(sandbox) = self.store().sandbox(stale.team, &stale.sandbox).await? else {
            return Err(error);
        };
        let sandbox = self.await_move(sandbox).await?;
        match sandbox.state() {
            // The host has yet to report its end, and has said why itself.
            State::Running if sandbox.lifecycle.generation == stale.generation => Err(error),
            State::Running => Ok(self.with_tokens(&sandbox.id, stored(&sandbox))),
            _ => Err(Error::not_running(&sandbox)),
        }
    }

    async fn known_route(&self, id: &SandboxId) -> Option<Route> {
        if let Some(route) = self.0.routes.get(id) {
            return Some(route);
        }
        let ticket = self.0.routes.ticket();
        let route = self.with_tokens(id, self.store().route(id).await?);
        self.0.routes.insert(ticket, id.clone(), route.clone());
        Some(route)
    }

    pub(crate) fn remember_route(&self, ticket: Ticket, sandbox: &Sandbox) -> Result<Route, Error> {
        if sandbox.state() != State::Running {
            return Err(Error::not_running(sandbox));
        }
        let (id, stored) = (sandbox.id.clone(), stored(sandbox));
        let route = self.with_tokens(&id, stored.clone());
        self.0.routes.insert(ticket, id.clone(), route.clone());
        let store = self.store().clone();
        tokio::spawn(async move { store.offer_route(&id, &stored).await });
        Ok(route)
    }

    pub(crate) async fn withdraw_route(&self, id: &SandboxId) {
        // Redis first, or memory could be filled from it again.
        self.store().withdraw_route(id).await;
        self.0.routes.remove(id);
        self.store().wake(Wakeup::Route(id.clone())).await;
    }

    fn with_tokens(&self, id: &SandboxId, stored: StoredRoute) -> Route {
        Route {
            sandbox: id.clone(),
            team: stored.team,
            host: stored.host,
            generation: stored.generation,
            tokens: self.tokens(id),
            ingress: stored.ingress,
        }
    }
}

fn stored(sandbox: &Sandbox) -> StoredRoute {
    StoredRoute {
        team: sandbox.team,
        host: sandbox.host,
        generation: sandbox.lifecycle.generation,
        ingress: sandbox.settings.ingress.clone(),
    }
}
