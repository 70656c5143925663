//! Shows a build's steps and elapsed time: on one live line in a terminal, else as plain lines.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const REDRAW: Duration = Duration::from_millis(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Stderr,
    Silent,
}

/// In the order in which they come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Waiting,
    Index,
    Essentials,
    Packages,
    Configuring,
    Packing,
}

impl Step {
    /// The step that a line from mmdebstrap announces.
    pub fn announced_by(line: &str) -> Option<Self> {
        let announcements = [
            ("I: running apt-get update", Self::Index),
            ("I: downloading packages", Self::Essentials),
            ("I: installing remaining packages", Self::Packages),
            ("I: running special hook", Self::Configuring),
        ];
        let mut announcements = announcements.into_iter();
        announcements.find_map(|(start, step)| line.starts_with(start).then_some(step))
    }

    fn describe(self) -> String {
        let work = match self {
            Self::Waiting => return "waiting for another process that is building it".into(),
            Self::Index => "reading the package index",
            Self::Essentials => "installing Debian's core",
            Self::Packages => "installing Python, Node, git and the compilers",
            Self::Configuring => "configuring",
            Self::Packing => "packing the image",
        };
        format!("[{}/{}] {work}", self as usize, Self::Packing as usize)
    }
}

pub struct Display {
    progress: Progress,
    live_line: Option<ProgressBar>,
    began: Instant,
    steps_shown: AtomicUsize,
}

impl Display {
    pub fn start(progress: Progress) -> Self {
        let live = progress == Progress::Stderr && io::stderr().is_terminal();
        let display = Self {
            progress,
            live_line: live.then(live_line),
            began: Instant::now(),
            steps_shown: AtomicUsize::new(0),
        };
        display.say("Building the base template. This takes a few minutes, once.");
        display
    }

    /// Ignores a step that has been reached before.
    pub fn enter(&self, step: Step) {
        let position = step as usize + 1;
        if self.steps_shown.fetch_max(position, Ordering::Relaxed) >= position {
            return;
        }
        match &self.live_line {
            Some(line) => line.set_message(step.describe()),
            None => self.say(&format!("{:>4} s  {}", self.seconds(), step.describe())),
        }
    }

    pub fn say(&self, text: &str) {
        match (&self.live_line, self.progress) {
            (Some(line), _) => line.println(text),
            // A closed pipe is no reason to give up the build.
            (None, Progress::Stderr) => drop(writeln!(io::stderr(), "{text}")),
            (None, Progress::Silent) => {}
        }
    }

    pub fn finish(self) {
        self.say(&format!("Built the base template in {} s.", self.seconds()));
    }

    fn seconds(&self) -> u64 {
        self.began.elapsed().as_secs()
    }
}

fn live_line() -> ProgressBar {
    let line = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    if let Ok(style) = ProgressStyle::with_template("{spinner} {elapsed_precise} {wide_msg}") {
        line.set_style(style);
    }
    line.enable_steady_tick(REDRAW);
    line
}
