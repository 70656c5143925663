//! Path patterns, and the ways in which a server may read a path.
//!
//! Servers disagree about dot segments, doubled slashes and percent-encoding, and a request is
//! forwarded as it was written. So rules are tried on every reading, and the strictest result holds.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use super::PatternError;

/// Proxies in a row may each decode a path once.
const MAX_DECODINGS: usize = 3;

/// `*` stands for any text within a segment, and `**` for any number of segments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathPattern {
    text: String,
    segments: Vec<String>,
}

impl PathPattern {
    pub(super) fn matches(&self, reading: &str, ignore_case: bool) -> bool {
        let same = |a: &u8, b: &u8| a == b || ignore_case && a.eq_ignore_ascii_case(b);
        let segment_matches = |pattern: &String, segment: &&str| {
            glob(pattern.as_bytes(), segment.as_bytes(), |b| *b == b'*', same)
        };
        let segments: Vec<&str> = segments(reading).collect();
        glob(&self.segments, &segments, |s| s == "**", segment_matches)
    }
}

fn segments(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|segment| !segment.is_empty())
}

/// Backtracks only to the latest star, so that hostile input cannot make it slow.
fn glob<P, T>(
    pattern: &[P],
    input: &[T],
    is_star: impl Fn(&P) -> bool,
    matches: impl Fn(&P, &T) -> bool,
) -> bool {
    let (mut in_pattern, mut in_input) = (0, 0);
    let mut latest_star = None;
    while let Some(item) = input.get(in_input) {
        match (pattern.get(in_pattern), latest_star) {
            (Some(part), _) if is_star(part) => {
                in_pattern += 1;
                latest_star = Some((in_pattern, in_input));
            }
            (Some(part), _) if matches(part, item) => {
                in_pattern += 1;
                in_input += 1;
            }
            (_, Some((after_star, swallowed))) => {
                (in_pattern, in_input) = (after_star, swallowed + 1);
                latest_star = Some((in_pattern, in_input));
            }
            (_, None) => return false,
        }
    }
    pattern[in_pattern..].iter().all(is_star)
}

impl FromStr for PathPattern {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        let text = text.trim();
        let segments: Vec<String> = segments(&decode(text)).map(str::to_owned).collect();
        let problem = if !text.starts_with('/') {
            "is not a path; begin it with /"
        } else if text.contains(['?', '#']) {
            "has a query, but rules see the path alone"
        } else if segments
            .iter()
            .any(|segment| segment == "." || segment == "..")
        {
            "has a dot segment; write the path that it leads to"
        } else if segments.iter().any(|s| s.contains("**") && s != "**") {
            "has ** inside a segment; write it between slashes, as in /deploy/**"
        } else {
            let text = text.to_owned();
            return Ok(Self { text, segments });
        };
        Err(PatternError::new(text, problem))
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

serde_as_text!(PathPattern, "a path such as /deploy/**");

/// Every path that a server may take `target` for, each decoded.
pub(super) fn readings(target: &str) -> BTreeSet<String> {
    let path = target.split('?').next().unwrap_or(target);
    let mut found = BTreeSet::from([path.to_owned()]);
    let steps: [fn(&str) -> Vec<String>; 7] = [
        without_leading_host,
        |path| vec![cut_at(path, '#').to_owned()],
        |path| vec![resolve_dots(path, true), resolve_dots(path, false)],
        decodings,
        |path| vec![cut_at(path, '\0').replace('\\', "/")],
        |path| vec![without_parameters(path)],
        |path| vec![resolve_dots(path, true), resolve_dots(path, false)],
    ];
    for step in steps {
        let more: Vec<String> = found.iter().flat_map(|path| step(path)).collect();
        found.extend(more);
    }
    found.iter().map(|path| decode(path)).collect()
}

fn cut_at(text: &str, mark: char) -> &str {
    text.split(mark).next().unwrap_or(text)
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn decodings(path: &str) -> Vec<String> {
    let only_dots = path.replace("%2e", ".").replace("%2E", ".");
    let repeated = std::iter::successors(Some(decode(path)), |path| Some(decode(path)));
    repeated.take(MAX_DECODINGS).chain([only_dots]).collect()
}

/// A server that parses the path as a relative URL reads `//a/b` as the host `a` and the path `/b`.
fn without_leading_host(path: &str) -> Vec<String> {
    let slashes = ['/', '\\'];
    let rest = path.trim_start_matches(slashes);
    let has_host = path.len() - rest.len() > 1;
    let after_host = &rest[rest.find(slashes).unwrap_or(rest.len())..];
    has_host
        .then(|| after_host.to_owned())
        .into_iter()
        .collect()
}

/// Servlet containers read `/a;x/b` as `/a/b`.
fn without_parameters(path: &str) -> String {
    let segments: Vec<&str> = path.split('/').map(|part| cut_at(part, ';')).collect();
    segments.join("/")
}

fn resolve_dots(path: &str, merge_slashes: bool) -> String {
    let mut kept = Vec::new();
    for segment in path.strip_prefix('/').unwrap_or(path).split('/') {
        match segment {
            "." => {}
            "" if merge_slashes => {}
            ".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    format!("/{}", kept.join("/"))
}
