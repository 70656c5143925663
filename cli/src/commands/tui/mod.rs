//! `tui`: sandboxes, denials and waiting requests on one screen.

mod screen;
mod state;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_sdk::{Approval, AuditFilter, Client, Filter, SandboxInfo};
use futures::StreamExt;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyEventKind};
use serde_json::json;
use tokio::sync::mpsc::{self, Sender};
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::state::{Action, MAX_DENIALS, State, Update};
use super::exec::ending_signals;
use crate::output::Output;

const REFRESH_EVERY: Duration = Duration::from_secs(1);
const QUEUED_UPDATES: usize = 64;

pub async fn run(client: &Client, output: Output) -> Result<()> {
    let (sandboxes, approvals) = lists(client).await?;
    let denials = client.audit(&denied(), MAX_DENIALS).await?;
    if output.is_json() {
        let all = json!({ "sandboxes": sandboxes, "denials": denials, "approvals": approvals });
        return output.item(&all, "");
    }
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        "this needs a terminal; --json prints the same once"
    );
    let (updates, mut arrivals) = mpsc::channel(QUEUED_UPDATES);
    let mut tasks = JoinSet::new();
    let seen = denials.last().map_or(0, |row| row.seq);
    tasks.spawn(follow_denials(client.clone(), seen, updates.clone()));
    tasks.spawn(refresh(client.clone(), updates.clone()));
    let mut state = State::default();
    state.update(Update::Lists(sandboxes, approvals));
    state.update(Update::Denials(denials));

    // From here on no signal may end us before the terminal is restored.
    let mut signals = ending_signals()?;
    let mut screen = Screen(ratatui::try_init().context("cannot set the terminal up")?);
    let keys = updates.clone();
    std::thread::spawn(move || read_keys(&keys));
    loop {
        screen.0.draw(|frame| screen::draw(frame, &state))?;
        let update = tokio::select! {
            Some(update) = arrivals.recv() => update,
            _ = signals.next() => return Ok(()),
        };
        match state.update(update) {
            Some(Action::Quit) => return Ok(()),
            Some(action) => drop(tasks.spawn(decide(client.clone(), action, updates.clone()))),
            None => drop(tasks.try_join_next()),
        }
    }
}

struct Screen(DefaultTerminal);

impl Drop for Screen {
    fn drop(&mut self) {
        // This fails only if the terminal is gone.
        let _ = ratatui::try_restore();
    }
}

fn denied() -> AuditFilter {
    AuditFilter {
        outcome: Some("denied".into()),
        ..AuditFilter::default()
    }
}

async fn lists(client: &Client) -> berth_sdk::Result<(Vec<SandboxInfo>, Vec<Approval>)> {
    let all = Filter::default();
    let (sandboxes, approvals) = tokio::try_join!(client.list(&all), client.approvals())?;
    let infos = sandboxes.iter().map(|sandbox| sandbox.info().clone());
    Ok((infos.collect(), approvals))
}

async fn refresh(client: Client, updates: Sender<Update>) {
    while !updates.is_closed() {
        sleep(REFRESH_EVERY).await;
        let update = match lists(&client).await {
            Ok((sandboxes, approvals)) => Update::Lists(sandboxes, approvals),
            Err(error) => Update::Outage(error.to_string()),
        };
        updates.send(update).await.ok();
    }
}

async fn follow_denials(client: Client, mut seen: i64, updates: Sender<Update>) {
    while !updates.is_closed() {
        match client.audit_after(&denied(), seen).await {
            Ok(rows) => {
                seen = rows.last().map_or(seen, |row| row.seq);
                updates.send(Update::Denials(rows)).await.ok();
            }
            // The other task shows an outage.
            Err(_) => sleep(REFRESH_EVERY).await,
        }
    }
}

async fn decide(client: Client, action: Action, updates: Sender<Update>) {
    let decided = match action {
        Action::Approve(id, scope) => client.approve(&id, scope).await,
        Action::Deny(id) => client.deny(&id).await,
        Action::Quit => return,
    };
    let message = match decided {
        Ok(request) => format!("{}: {} {}", request.state, request.method, request.url),
        Err(error) => error.to_string(),
    };
    updates.send(Update::Message(message)).await.ok();
}

fn read_keys(updates: &Sender<Update>) {
    loop {
        let update = match event::read() {
            Ok(Event::Key(key)) if key.kind == KeyEventKind::Press => Update::Key(key),
            Ok(_) => Update::Redraw,
            Err(_) => Update::InputClosed,
        };
        if updates.blocking_send(update).is_err() {
            return;
        }
    }
}
