//! The commands that need a terminal, on a real one.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};

use nix::pty::{Winsize, openpty};
use tokio::process::Child;

use super::Project;
use crate::harness::{Berth, Cli, eventually};

pub struct Terminal {
    child: Child,
    keys: File,
    shown: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    pub fn run(mut cli: Cli, ws_row: u16, ws_col: u16) -> Self {
        let size = Winsize {
            ws_row,
            ws_col,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        let pair = openpty(&size, None).unwrap();
        let device = || pair.slave.try_clone().unwrap();
        let command = cli
            .command
            .stdin(device())
            .stdout(device())
            .stderr(device());
        let (child, keys) = (command.spawn().unwrap(), File::from(pair.master));
        let shown = Arc::new(Mutex::new(Vec::new()));
        let (mut screen, kept) = (keys.try_clone().unwrap(), shown.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = screen.read(&mut buffer) {
                kept.lock().unwrap().extend(&buffer[..length]);
            }
        });
        Self { child, keys, shown }
    }

    pub fn type_in(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    pub async fn shows(&self, text: &str) {
        let has_it = async || String::from_utf8_lossy(&self.shown.lock().unwrap()).contains(text);
        eventually(text, async || has_it().await.then_some(())).await;
    }

    pub async fn status(mut self) -> Option<i32> {
        eventually("the command to end", async || {
            self.child.try_wait().unwrap()
        })
        .await
        .code()
    }
}

#[tokio::test]
async fn an_agent_outlives_its_terminal_and_takes_another() {
    let project = Project::new(Berth::shared().await, "touch a");
    let mut first = Terminal::run(
        project.berth(&["run", "shell", "--name", "attached"]),
        30,
        100,
    );
    first.shows("~/work").await;
    first.type_in("kept=$((6 * 7)); stty size\n");
    first.shows("30 100").await;
    first.type_in("\x1d");
    assert_eq!(first.status().await, Some(0));

    let mut second = Terminal::run(project.berth(&["attach", "attached"]), 40, 120);
    second.shows("Ctrl-]").await;
    second.type_in("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; exit $kept\n");
    assert_eq!(second.status().await, Some(42));
    project.berth(&["rm", "attached"]).ok().await;
}

#[tokio::test]
async fn the_tui_shows_a_denial_as_it_happens_and_lets_a_request_go() {
    let rule = "[[egress.rules]]\nhost = 'api.example.test'\naction = 'ask'";
    let (server, mock) = crate::egress::with_mock(rule).await;
    server.cli(&["create", "--name", "watched"]).ok().await;
    let mut tui = Terminal::run(server.cli(&["tui"]), 40, 200);
    tui.shows("watched").await;
    let curl = |url| {
        server
            .cli(&["exec", "watched", "--", "curl", "-sS", url])
            .ok()
    };
    curl("https://unlisted.example.test/").await;
    tui.shows("unlisted.example.test").await;
    let approve = async {
        tui.shows("https://api.example.test/deploy").await;
        assert!(mock.requests().is_empty());
        tui.type_in("ja");
    };
    assert_eq!(
        tokio::join!(curl("https://api.example.test/deploy"), approve).0,
        "ok"
    );
    tui.type_in("q");
    assert_eq!(tui.status().await, Some(0));
}
