//! Changes from given bytes in place of a guest's, for the fuzz targets.

use bytes::Bytes;
use futures::{StreamExt, stream};
use serde_json::Value;

use super::git::{self, Output};
use super::views::Changes;
use crate::public::command::Event;

/// The answer to an apply, had `list.sh` and `git cat-file` printed these pieces.
pub async fn changes(listing: Vec<Bytes>, contents: Vec<Bytes>, budget: u64) -> Option<Value> {
    let mut listing = git::parse_listing(output(listing), |_| true).await.ok()?;
    let read = git::parse_contents(output(contents), &mut listing, budget);
    read.await.ok()?;
    serde_json::to_value(Changes::new(listing, true)).ok()
}

fn output(pieces: Vec<Bytes>) -> Output {
    Output::new(stream::iter(pieces).map(Event::Stdout).map(Ok).boxed())
}
