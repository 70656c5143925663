//! What the user commands read: from a sandbox, and from the user's own files.
//!
//! The `berth` crate has no library, so its parsers are compiled here from their files.

#[path = "../../../cli/src/commands/workplace/agent_file.rs"]
mod agent_file;
#[path = "../../../cli/src/commands/secret/dotenv.rs"]
mod dotenv;
#[expect(dead_code, reason = "the settings are only read here")]
#[path = "../../../cli/src/commands/workplace/mcp.rs"]
mod mcp;
#[expect(dead_code, reason = "only whole archives are unpacked here")]
#[path = "../../../cli/src/commands/cp/unpack.rs"]
mod unpack;

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use berth_sdk::fuzz::{sent_of_file, sent_of_remote};

use self::agent_file::Agent;
use crate::archives::archive;
use crate::input::{holds, parts, text, texts};
use crate::jail;

const TARGET: &str = "/in";
const BYSTANDER: &str = "/out";

/// A tar from a sandbox. Nothing outside the target changes, and no link in it leads out.
pub fn copy_out(input: &[u8]) -> Option<()> {
    let scratch = tempfile::tempdir_in("/dev/shm").expect("make a folder");
    jail::within(File::open(&scratch).expect("open a folder"), || {
        fs::write(BYSTANDER, "untouched").expect("write a file");
        let target = unpack::Target::open(Path::new(TARGET)).expect("make the target");
        let outcome = target.unpack(&archive(input)[..]);
        assert_eq!(fs::read_dir("/").expect("list a folder").count(), 2);
        assert_eq!(fs::read(BYSTANDER).expect("read a file"), b"untouched");
        assert_eq!(fs::metadata(BYSTANDER).expect("find a file").nlink(), 1);
        assert_harmless(Path::new(TARGET));
        outcome.ok().map(drop)
    })
}

fn assert_harmless(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let (path, found) = (entry.path(), entry.metadata().expect("find a file"));
        assert_eq!(found.mode() & 0o7000, 0);
        let leads_to = path.canonicalize().ok();
        assert!(
            leads_to.is_none_or(|end| end.starts_with(TARGET)),
            "{path:?}"
        );
        if found.is_dir() {
            assert_harmless(&path);
        }
    }
}

/// A file's path, and its text before and after a token, which must not be sent.
pub fn credential_scan(input: &[u8]) -> Option<()> {
    let token = format!("ghp_{}", "a1".repeat(18));
    (!holds(input, b"a1a1")).then_some(())?;
    let [path, before, after] = parts(input).try_into().ok()?;
    let content = [before, token.as_bytes(), after].join(&b' ');
    if let (Some(before), Some(after)) = (text(before), text(after)) {
        let remote = sent_of_remote(&format!("{before}:{token}@{after}"));
        assert!(remote.is_none_or(|remote| !remote.contains(&token)));
    }
    let sent = sent_of_file(text(path)?, &content)?;
    assert!(!holds(&sent, token.as_bytes()));
    Some(())
}

/// Names are apart and on their own lines, and line ends change nothing.
pub fn dotenv(input: &[u8]) -> Option<()> {
    let text = text(input)?.replace('\r', "");
    let entries = dotenv::parse(&text);
    assert_eq!(dotenv::parse(&text.replace('\n', "\r\n")), entries);
    let entries = entries.ok()?;
    assert!(entries.is_sorted_by(|earlier, later| earlier.line < later.line));
    for entry in &entries {
        let line = text.lines().nth(entry.line - 1);
        assert!(line.is_some_and(|line| line.contains(&entry.name)));
    }
    (!entries.is_empty()).then_some(())
}

/// A file's name and text. The agent has a program, and a name that a sandbox can have.
pub fn agent_file(input: &[u8]) -> Option<()> {
    let [name, text] = texts(input)?;
    let agent = Agent::parse(name, text).ok()?;
    assert!(!agent.command[0].is_empty());
    let sandbox = format!("{}-1", agent.name);
    assert_eq!(berth_model::limits::check_sandbox_name(&sandbox), Ok(()));
    Some(())
}
