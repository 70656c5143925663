//! What a guest tells the host and the control plane.

use std::path::{Component, Path};

use berth_api::fuzz as api;
use berth_host_agent::fuzz::clean_audit_detail;
use berth_proto::changes::{link_refusal, path_refusal};
use berth_proto::guest::Frame;
use berth_proto::wire::{self, Reader};
use bytes::Bytes;
use serde_json::{Value, json};

use crate::input::{block_on, in_one_piece, parts, pieces, reader, texts};

/// Small, so that the fuzzer gets past it.
const CONTENT_BUDGET: u64 = 200;

/// Frames are the same however the stream is cut, and after they are passed on.
pub fn frames(input: &[u8]) -> Option<()> {
    let frames = read_frames(in_one_piece(input));
    assert_eq!(read_frames(pieces(input)), frames);
    let mut passed_on = Vec::new();
    for frame in &frames {
        wire::encode(frame, &mut passed_on).expect("a frame that was read can be written");
    }
    assert_eq!(read_frames(in_one_piece(&passed_on)), frames);
    (!frames.is_empty()).then_some(())
}

fn read_frames(pieces: Vec<Bytes>) -> Vec<Frame> {
    let (mut reader, mut frames) = (Reader::new(reader(pieces)), Vec::new());
    while let Ok(Some(frame)) = block_on(reader.read()) {
        frames.push(frame);
    }
    frames
}

/// A text and two secrets, neither of which may reach the record.
pub fn audit_detail(input: &[u8]) -> Option<()> {
    let [text, first, second] = texts(input)?;
    let mut detail = json!({ "args": [text] });
    clean_audit_detail(&mut detail, &[first, second]);
    let recorded = detail["args"][0].as_str().expect("a text stays one");
    assert!(!recorded.contains('\0'));
    let is_masked = |secret: &&str| secret.len() >= 6 && !secret.contains('\u{fffd}');
    for secret in [first, second].into_iter().filter(is_masked) {
        let mut unmasked = recorded.split("[secret]");
        let is_like_mask = text.contains("[secret]");
        assert!(is_like_mask || !unmasked.any(|part| part.contains(secret)));
    }
    (recorded != text).then_some(())
}

/// A changed path, and a target if it is a symlink. What is accepted stays in the folder.
pub fn change_paths(input: &[u8]) -> Option<()> {
    let [path, target] = texts(input)?;
    path_refusal(path).is_none().then_some(())?;
    assert_stays_inside(Path::new(path));
    link_refusal(path, target.as_bytes())
        .is_none()
        .then_some(())?;
    assert_stays_inside(&Path::new(path).with_file_name("").join(target));
    Some(())
}

fn assert_stays_inside(path: &Path) {
    let mut depth = 0_usize;
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => depth = depth.checked_sub(1).expect("it climbs out"),
            Component::Normal(name) if !name.eq_ignore_ascii_case(".git") => depth += 1,
            _ => panic!("{path:?} is absolute, or leads into .git"),
        }
    }
}

/// Git's list of changes, and their contents. A patch hides no change.
pub fn changes(input: &[u8]) -> Option<()> {
    let [listing, contents] = parts(input).try_into().ok()?;
    let read = |cut: fn(&[u8]) -> Vec<Bytes>| {
        block_on(api::changes(cut(listing), cut(contents), CONTENT_BUDGET))
    };
    let changes = read(in_one_piece);
    assert_eq!(read(pieces), changes);
    let changes = changes?;
    let committed = items(&changes["commits"]).flat_map(|commit| items(&commit["files"]));
    let mut delivered_bytes = 0;
    for file in items(&changes["files"]).chain(committed) {
        if file["refusal"].is_null() {
            let paths = [&file["path"], &file["old_path"]].map(Value::as_str);
            for path in paths.into_iter().flatten() {
                assert_stays_inside(Path::new(path));
            }
        }
        let [old, new] = ["old_content", "content"].map(|side| file[side].as_str().unwrap_or(""));
        if let Some(patch) = file["patch"].as_str() {
            assert_eq!(patch.is_empty(), old == new, "{file}");
        }
        if !new.is_empty() {
            delivered_bytes += file["size"].as_u64().expect("a file has a size");
        }
    }
    assert!(delivered_bytes <= CONTENT_BUDGET);
    (delivered_bytes > 0).then_some(())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
