//! What tenants send to have a template built.

use std::io::Write;
use std::path::{Component, PathBuf};

use berth_model::Pairs;
use berth_scheduler::builds::{Action, Recipe, Source, Word};
use berth_scheduler::fuzz::{Content, Entries, expand, read_archive, write_archive};

use crate::archives::archive;
use crate::input::text;

const MAX_EXPANDED_BYTES: usize = 1 << 20;

/// Steps keep their order and lines, line ends change nothing, and no value grows without bound.
pub fn dockerfile(input: &[u8]) -> Option<()> {
    let text = text(input)?;
    let mut variables = Pairs::from([("A".into(), "x y".into())]);
    let read = |text: &str| Recipe::from_dockerfile(text, Some("digest"), &variables).ok();
    let recipe = read(text)?;
    let lines = Vec::from_iter(recipe.steps.iter().filter_map(|step| step.line));
    assert!(lines.is_sorted_by(|earlier, later| earlier < later));
    assert!(lines.iter().all(|line| *line <= text.lines().count()));
    if !text.contains('\r') {
        let from_windows = read(&format!("\u{feff}{}", text.replace('\n', "\r\n")));
        let from_windows = from_windows.expect("line ends make no difference");
        assert_eq!(actions(&from_windows), actions(&recipe));
    }
    for (name, word) in actions(&recipe).into_iter().flat_map(words) {
        let value = expand(word, &variables).ok()?;
        assert!(value.len() <= MAX_EXPANDED_BYTES);
        variables.extend(name.map(|name| (name.clone(), value)));
    }
    Some(())
}

fn actions(recipe: &Recipe) -> Vec<&Action> {
    recipe.steps.iter().map(|step| &step.action).collect()
}

/// Each with the variable that it sets, if any.
fn words(action: &Action) -> Vec<(Option<&String>, &Word)> {
    match action {
        Action::Env(pairs) | Action::Arg(pairs) => {
            Vec::from_iter(pairs.iter().map(|(name, word)| (Some(name), word)))
        }
        Action::Workdir(word) | Action::User(word) => vec![(None, word)],
        Action::Copy(transfer) => {
            let sources = transfer.sources.iter().filter_map(|source| match source {
                Source::Pattern(word) | Source::Inline { content: word, .. } => Some(word),
                Source::Matched(_) => None,
            });
            let all = sources.chain([&transfer.destination]);
            all.map(|word| (None, word)).collect()
        }
        Action::Run { .. } | Action::Nothing => Vec::new(),
    }
}

/// An uploaded folder. No name leaves it, and the guest gets what was uploaded.
pub fn context(input: &[u8]) -> Option<()> {
    let mut upload = tempfile::tempfile().expect("make a file");
    upload.write_all(&archive(input)).expect("write a file");
    let entries = read_archive(upload).ok()?;
    let mut names = entries.keys().flat_map(|path| path.components());
    assert!(names.all(|name| matches!(name, Component::Normal(_))));
    let passed_on = read_archive(write_archive(&entries).ok()?);
    let passed_on = passed_on.expect("what was written can be read");
    assert_eq!(files(&passed_on), files(&entries));
    Some(())
}

fn files(entries: &Entries) -> Vec<(&PathBuf, String)> {
    let hashes = entries.iter().filter_map(|(path, entry)| {
        let Content::Stored { hash, .. } = &entry.content else {
            return None;
        };
        Some((path, hash.to_string()))
    });
    hashes.collect()
}
