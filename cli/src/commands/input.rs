//! Text that the user gives in a file or on standard input.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

/// The name that stands for standard input.
pub const STDIN: &str = "-";
const MAX_BYTES: u64 = 1 << 20;

pub fn name(path: &Path) -> String {
    match path == Path::new(STDIN) {
        true => "standard input".to_owned(),
        false => path.display().to_string(),
    }
}

/// Without its byte-order mark, if it has one.
pub fn read_text(path: &Path) -> Result<String> {
    let (name, mut bytes) = (name(path), Vec::new());
    let mut read = |source: &mut dyn Read| source.take(MAX_BYTES + 1).read_to_end(&mut bytes);
    let length = match path == Path::new(STDIN) {
        true => read(&mut io::stdin()),
        false => File::open(path).and_then(|mut file| read(&mut file)),
    };
    let length = length.with_context(|| format!("cannot read {name}"))?;
    ensure!(
        length as u64 <= MAX_BYTES,
        "{name} is over the limit of {} MiB",
        MAX_BYTES >> 20
    );

    let text = str::from_utf8(&bytes).map_err(|error| error.valid_up_to());
    // UTF-16 without a byte-order mark passes for UTF-8 that is full of NUL.
    let text = text.and_then(|text| text.find('\0').map_or(Ok(text), Err));
    let text = text.map_err(|offset| {
        let line = bytes[..offset]
            .iter()
            .filter(|&&byte| byte == b'\n')
            .count()
            + 1;
        anyhow!("{name}: line {line}: this is not UTF-8 text; save it as UTF-8")
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
