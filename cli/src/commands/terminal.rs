//! The user's own terminal: its size, and raw mode that is always undone.

use std::io;

use anyhow::{Context, Result};
use berth_sdk::TerminalSize;
use nix::sys::termios::{self, SetArg, Termios};

const FALLBACK_SIZE: TerminalSize = TerminalSize { cols: 80, rows: 24 };

pub fn size() -> TerminalSize {
    let terminals = [console::Term::stdout(), console::Term::stderr()];
    let size = terminals.iter().find_map(console::Term::size_checked);
    size.map_or(FALLBACK_SIZE, |(rows, cols)| TerminalSize { cols, rows })
}

/// While it lives, every key goes to the sandbox as it is typed, Ctrl-C included.
pub struct RawMode {
    saved: Termios,
}

impl RawMode {
    pub fn enter() -> Result<Self> {
        let saved = termios::tcgetattr(io::stdin()).context("cannot read the terminal's mode")?;
        let mut raw = saved.clone();
        termios::cfmakeraw(&mut raw);
        termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &raw)
            .context("cannot set the terminal's mode")?;
        Ok(Self { saved })
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // What is still unread was meant for the sandbox, which can also make a terminal send
        // text, so none of it may reach the user's shell. This fails only if the terminal is gone.
        let _ = termios::tcflush(io::stdin(), termios::FlushArg::TCIFLUSH);
        let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &self.saved);
    }
}
