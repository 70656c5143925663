//! Draws the state. Every text passes `printable`, since sandboxes wrote much of it.

use chrono::Utc;
use ratatui::Frame;
use ratatui::layout::Constraint::{self, Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style};
use ratatui::text::Line;
use ratatui::widgets::{Block, Paragraph, Row, Table, TableState, Wrap};

use super::state::{Pane, State};
use crate::commands::values::show_duration;
use crate::commands::{approvals, audit};
use crate::output::printable;

const KEYS: &str = "Tab pane  ↑↓ choose  a approve  A approve for the sandbox  d deny  q quit";

pub fn draw(frame: &mut Frame, state: &State) {
    let request = state.approval_row().map(|row| &state.approvals[row]);
    let shown = if request.is_some() {
        Fill(2)
    } else {
        Length(0)
    };
    let heights = [Fill(1), shown, Fill(1), Fill(1), Length(1)];
    let [waiting, chosen, running, denied, footer] = Layout::vertical(heights).areas(frame.area());
    draw_approvals(frame, waiting, state);
    draw_sandboxes(frame, running, state);
    draw_denials(frame, denied, state);
    if let Some(request) = request {
        let lines = approvals::describe(request);
        let lines: Vec<_> = lines
            .iter()
            .map(|line| Line::from(printable(line)))
            .collect();
        let text = Paragraph::new(lines)
            .wrap(Wrap { trim: false })
            .scroll((state.request_line, 0));
        frame.render_widget(
            text.block(Block::bordered().title(" Request (PgUp, PgDn) ")),
            chosen,
        );
    }
    let line = match (&state.outage, state.message.as_str()) {
        (Some(cause), _) => Line::styled(printable(cause), Color::Red),
        (None, "") => Line::from(KEYS),
        (None, message) => Line::styled(printable(message), Color::Yellow),
    };
    frame.render_widget(line, footer);
}

fn draw_approvals(frame: &mut Frame, area: Rect, state: &State) {
    let rows = state.approvals.iter().map(|request| {
        [
            show_duration(request.expires_at - Utc::now()),
            state.name_of(&request.sandbox).to_owned(),
            approvals::headline(request),
        ]
    });
    let columns = [
        ("LEFT", Length(5)),
        ("SANDBOX", Length(20)),
        ("REQUEST", Fill(1)),
    ];
    let table = table("Approvals", state.focus == Pane::Approvals, columns, rows);
    let mut selection = TableState::new().with_selected(state.approval_row());
    frame.render_stateful_widget(table, area, &mut selection);
}

fn draw_sandboxes(frame: &mut Frame, area: Rect, state: &State) {
    let rows = state.sandboxes.iter().map(|sandbox| {
        [
            state.name_of(&sandbox.id).to_owned(),
            sandbox.state.clone(),
            sandbox.isolation.clone(),
            show_duration(Utc::now() - sandbox.created_at),
            sandbox.template_label().into(),
        ]
    });
    let columns = [
        ("SANDBOX", Length(26)),
        ("STATE", Length(8)),
        ("ISOLATION", Length(11)),
        ("AGE", Length(5)),
        ("TEMPLATE", Fill(1)),
    ];
    let has_focus = state.focus == Pane::Sandboxes;
    let mut selection = TableState::new().with_selected(has_focus.then_some(state.sandbox_row));
    frame.render_stateful_widget(
        table("Sandboxes", has_focus, columns, rows),
        area,
        &mut selection,
    );
}

fn draw_denials(frame: &mut Frame, area: Rect, state: &State) {
    let rows = state.denials.iter().map(|row| {
        [
            row.time.format("%H:%M:%S").to_string(),
            state
                .name_of(row.sandbox.as_ref().unwrap_or(&row.actor))
                .to_owned(),
            row.kind.clone(),
            audit::brief(&row.detail),
        ]
    });
    let columns = [
        ("UTC", Length(8)),
        ("WHO", Length(20)),
        ("KIND", Length(15)),
        ("DETAIL", Fill(1)),
    ];
    let has_focus = state.focus == Pane::Denials;
    let mut selection = TableState::new().with_selected(has_focus.then_some(state.denial_row));
    frame.render_stateful_widget(
        table("Denials", has_focus, columns, rows),
        area,
        &mut selection,
    );
}

fn table<const COLUMNS: usize>(
    title: &str,
    has_focus: bool,
    columns: [(&'static str, Constraint); COLUMNS],
    rows: impl ExactSizeIterator<Item = [String; COLUMNS]>,
) -> Table<'static> {
    let border = if has_focus { Color::Cyan } else { Color::Reset };
    let block = Block::bordered()
        .title(format!(" {title} ({}) ", rows.len()))
        .border_style(border);
    let rows = rows.map(|cells| Row::new(cells.map(|cell| printable(&cell))));
    Table::new(rows, columns.map(|(_, width)| width))
        .header(Row::new(columns.map(|(heading, _)| heading)).style(Style::new().bold()))
        .row_highlight_style(Style::new().reversed())
        .block(block)
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::super::state::tests::{key, waiting};
    use super::*;

    #[test]
    fn a_request_shows_its_escapes_as_text_on_a_screen_of_any_size() {
        let mut state = State::default();
        state.update(waiting(&["one"], "https://a.test/\x1b[2J\u{202e}"));
        state.update(key('j'));
        let drawn = |columns, rows| {
            let mut terminal = Terminal::new(TestBackend::new(columns, rows)).unwrap();
            terminal.draw(|frame| draw(frame, &state)).unwrap();
            terminal.backend().to_string()
        };
        let screen = drawn(100, 40);
        assert_eq!(
            screen.matches(r"https://a.test/\u{1b}[2J\u{202e}").count(),
            3,
            "{screen}"
        );
        assert!(!drawn(3, 2).contains('\x1b'));
    }
}
