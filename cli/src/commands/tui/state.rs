//! What the screen shows, and what each key does. No I/O.

use std::collections::VecDeque;

use berth_sdk::{Approval, ApprovalScope, AuditRow, SandboxInfo};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

pub const MAX_DENIALS: usize = 500;

pub enum Update {
    Lists(Vec<SandboxInfo>, Vec<Approval>),
    /// Oldest first.
    Denials(Vec<AuditRow>),
    Outage(String),
    Message(String),
    Key(KeyEvent),
    Redraw,
    InputClosed,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Approve(String, ApprovalScope),
    Deny(String),
    Quit,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Pane {
    #[default]
    Approvals,
    Sandboxes,
    Denials,
}

#[derive(Default)]
pub struct State {
    pub sandboxes: Vec<SandboxInfo>,
    pub approvals: Vec<Approval>,
    /// Newest first.
    pub denials: VecDeque<AuditRow>,
    pub focus: Pane,
    pub sandbox_row: usize,
    pub denial_row: usize,
    /// How far the chosen request is scrolled.
    pub request_line: u16,
    pub outage: Option<String>,
    pub message: String,
    /// By ID, and only ever set by a key, so that no request can slip under a decision that was
    /// meant for another.
    chosen: Option<String>,
}

impl State {
    pub fn update(&mut self, update: Update) -> Option<Action> {
        match update {
            Update::Lists(sandboxes, approvals) => {
                (self.sandboxes, self.approvals, self.outage) = (sandboxes, approvals, None);
            }
            Update::Denials(rows) => {
                rows.into_iter()
                    .for_each(|row| self.denials.push_front(row));
                self.denials.truncate(MAX_DENIALS);
            }
            Update::Outage(cause) => self.outage = Some(cause),
            Update::Message(message) => self.message = message,
            Update::Key(key) => return self.press(key),
            Update::Redraw => {}
            Update::InputClosed => return Some(Action::Quit),
        }
        None
    }

    pub fn approval_row(&self) -> Option<usize> {
        let chosen = self.chosen.as_ref()?;
        self.approvals
            .iter()
            .position(|request| request.id == *chosen)
    }

    /// A sandbox's name, if it has one.
    pub fn name_of<'a>(&'a self, id: &'a str) -> &'a str {
        let sandbox = self.sandboxes.iter().find(|sandbox| sandbox.id == id);
        sandbox
            .and_then(|sandbox| sandbox.name.as_deref())
            .unwrap_or(id)
    }

    fn press(&mut self, key: KeyEvent) -> Option<Action> {
        self.message.clear();
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return (key.code == KeyCode::Char('c')).then_some(Action::Quit);
        }
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Some(Action::Quit),
            KeyCode::Char('a') => {
                return Some(Action::Approve(self.take_chosen()?, ApprovalScope::Once));
            }
            KeyCode::Char('A') => {
                return Some(Action::Approve(self.take_chosen()?, ApprovalScope::Sandbox));
            }
            KeyCode::Char('d') => return Some(Action::Deny(self.take_chosen()?)),
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::PageDown => self.request_line = self.request_line.saturating_add(4),
            KeyCode::PageUp => self.request_line = self.request_line.saturating_sub(4),
            KeyCode::Tab => {
                self.focus = match self.focus {
                    Pane::Approvals => Pane::Sandboxes,
                    Pane::Sandboxes => Pane::Denials,
                    Pane::Denials => Pane::Approvals,
                }
            }
            _ => {}
        }
        None
    }

    fn take_chosen(&mut self) -> Option<String> {
        if self.focus != Pane::Approvals || self.approval_row().is_none() {
            self.message = "choose a waiting request with the arrow keys first".into();
            return None;
        }
        self.chosen.take()
    }

    fn step(&mut self, by: isize) {
        let moved =
            |row: usize, rows: usize| row.saturating_add_signed(by).min(rows.saturating_sub(1));
        match self.focus {
            Pane::Sandboxes => self.sandbox_row = moved(self.sandbox_row, self.sandboxes.len()),
            Pane::Denials => self.denial_row = moved(self.denial_row, self.denials.len()),
            Pane::Approvals => {
                let row = self
                    .approval_row()
                    .map_or(0, |row| moved(row, self.approvals.len()));
                self.chosen = self.approvals.get(row).map(|request| request.id.clone());
                self.request_line = 0;
            }
        }
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;

    pub fn waiting(ids: &[&str], url: &str) -> Update {
        let request = |id| {
            let time = "2026-01-01T00:00:00Z";
            let fields = json!({
                "id": id, "sandbox": "s", "started_by": "key:a", "rule": "r", "method": "POST",
                "url": url, "headers": [], "body_start": url, "body_continues": false,
                "state": "waiting", "scope": "once", "created_at": time, "expires_at": time,
            });
            serde_json::from_value(fields).unwrap()
        };
        Update::Lists(Vec::new(), ids.iter().map(request).collect())
    }

    pub fn key(letter: char) -> Update {
        Update::Key(KeyCode::Char(letter).into())
    }

    #[test]
    fn a_decision_reaches_only_the_request_that_was_chosen() {
        let mut state = State::default();
        state.update(waiting(&["one", "two"], ""));
        assert_eq!(state.update(key('a')), None);
        state.update(key('j'));
        state.update(waiting(&["two"], ""));
        assert_eq!(state.update(key('a')), None);

        state.update(key('j'));
        state.update(waiting(&["three", "two"], ""));
        assert_eq!(state.update(key('d')), Some(Action::Deny("two".into())));
        assert_eq!(state.update(key('d')), None);
    }
}
