//! How rows are chained, and how a chain is checked.
//!
//! Each row's hash covers the row and the hash before it, under a key that the database does not
//! hold. So nobody with only SQL can change, insert or remove a row once it is chained. Its end is pinned
//! by links that are kept elsewhere.

use serde::{Deserialize, Serialize};

use super::{Event, Row};
use crate::TeamId;

/// A place in a chain. The default is the place before the first row.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub seq: i64,
    #[serde(with = "hex_text")]
    pub hash: Vec<u8>,
}

#[derive(Clone)]
pub struct ChainKey([u8; 32]);

impl ChainKey {
    pub fn derive(root_key: &[u8], team: TeamId) -> Self {
        let material = [root_key, team.0.as_bytes()].concat();
        Self(blake3::derive_key("berth audit chain v1", &material))
    }

    /// The link that `event` makes when it follows `previous`.
    pub fn extend(&self, previous: &Link, event: &Event) -> Link {
        let seq = previous.seq.saturating_add(1);
        let fields: [&[u8]; 10] = [
            &previous.hash,
            &seq.to_be_bytes(),
            event.id.as_bytes(),
            &event.time.timestamp_micros().to_be_bytes(),
            event.kind.as_bytes(),
            event.actor.as_bytes(),
            &[u8::from(event.sandbox.is_some())],
            event.sandbox.as_deref().unwrap_or_default().as_bytes(),
            event.outcome.as_bytes(),
            event.detail.as_bytes(),
        ];
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        for field in fields {
            // Without its length, text could move from one field to the next.
            hasher.update(&(field.len() as u64).to_be_bytes());
            hasher.update(field);
        }
        let hash = hasher.finalize().as_bytes().to_vec();
        Link { seq, hash }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("row {0} was changed, or was not written by Berth")]
    Changed(i64),
    #[error("{} removed", span(*.first, *.last))]
    Removed { first: i64, last: i64 },
    #[error("{} cut from the end", span(*.first, *.last))]
    Cut { first: i64, last: i64 },
    #[error("rows up to {0} were replaced: they do not match what was recorded of them")]
    Replaced(i64),
    #[error("the checkpoint {0} is damaged, or was not signed by this installation")]
    BadCheckpoint(String),
}

fn span(first: i64, last: i64) -> String {
    match first == last {
        true => format!("row {first} was"),
        false => format!("rows {first} to {last} were"),
    }
}

/// Checks rows in order. It goes on past a fault, so that one does not hide the next.
pub struct Walk {
    key: ChainKey,
    at: Link,
    /// Links that the chain must pass through, the furthest first.
    pins: Vec<Link>,
    faults: Vec<Fault>,
}

impl Walk {
    /// More would only repeat that the trail cannot be trusted.
    pub const MAX_FAULTS: usize = 100;

    pub fn new(key: ChainKey, start: Link, mut pins: Vec<Link>) -> Self {
        pins.retain(|pin| pin.seq > start.seq);
        pins.sort_by_key(|pin| std::cmp::Reverse(pin.seq));
        Self {
            key,
            at: start,
            pins,
            faults: Vec::new(),
        }
    }

    pub fn at(&self) -> &Link {
        &self.at
    }

    pub fn step(&mut self, row: Row) {
        let expected = self.key.extend(&self.at, &row.event);
        if row.seq > expected.seq {
            let (first, last) = (expected.seq, row.seq - 1);
            self.note(Fault::Removed { first, last });
        } else if row.seq < expected.seq || row.hash != expected.hash {
            self.note(Fault::Changed(row.seq));
        }
        while let Some(pin) = self.pins.pop_if(|pin| pin.seq <= row.seq) {
            if pin.seq == row.seq && pin.hash != row.hash {
                self.note(Fault::Replaced(pin.seq));
            }
        }
        let (seq, hash) = (row.seq, row.hash);
        self.at = Link { seq, hash };
    }

    pub fn finish(mut self) -> Vec<Fault> {
        if let Some(furthest) = self.pins.first() {
            let (first, last) = (self.at.seq + 1, furthest.seq);
            self.note(Fault::Cut { first, last });
        }
        self.faults
    }

    fn note(&mut self, fault: Fault) {
        if self.faults.len() < Self::MAX_FAULTS && self.faults.last() != Some(&fault) {
            self.faults.push(fault);
        }
    }
}

mod hex_text {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&hex::encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        hex::decode(String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;
    use uuid::Uuid;

    use super::*;

    fn key() -> ChainKey {
        ChainKey::derive(b"root", TeamId(Uuid::nil()))
    }

    fn chain(key: &ChainKey, length: usize) -> (Vec<Row>, Link) {
        let (mut rows, mut head) = (Vec::new(), Link::default());
        for number in 0..length {
            let event = Event::new("file.read", "key:a", json!({ "number": number }));
            head = key.extend(&head, &event);
            let (seq, hash) = (head.seq, head.hash.clone());
            rows.push(Row { seq, event, hash });
        }
        (rows, head)
    }

    fn faults(rows: Vec<Row>, pin: Link) -> Vec<Fault> {
        let mut walk = Walk::new(key(), Link::default(), vec![pin]);
        rows.into_iter().for_each(|row| walk.step(row));
        walk.finish()
    }

    const EDITS: [fn(&mut Event); 8] = [
        |event| event.id = Uuid::nil(),
        |event| event.time += chrono::TimeDelta::microseconds(1),
        |event| event.kind.push('x'),
        |event| event.actor.clear(),
        |event| event.sandbox = Some(String::new()),
        |event| event.outcome = "denied".into(),
        |event| event.detail.push(' '),
        |event| event.actor.insert(0, event.kind.pop().unwrap()),
    ];

    proptest! {
        #[test]
        fn any_edit_or_removal_is_found_and_named(index in 0..8_usize, edit in 0..EDITS.len()) {
            let (rows, head) = chain(&key(), 8);
            let seq = rows[index].seq;
            prop_assert_eq!(faults(rows.clone(), head.clone()), []);

            let mut edited = rows.clone();
            EDITS[edit](&mut edited[index].event);
            prop_assert_eq!(faults(edited, head.clone()), [Fault::Changed(seq)]);

            let cut = Fault::Cut { first: seq, last: 8 };
            prop_assert_eq!(faults(rows[..index].to_vec(), head.clone()), [cut]);

            let mut holed = rows;
            holed.remove(index);
            let (first, last) = (seq, seq);
            let removed = if seq == 8 { Fault::Cut { first, last } } else { Fault::Removed { first, last } };
            prop_assert_eq!(faults(holed, head), [removed]);
        }
    }

    #[test]
    fn a_chain_that_grew_again_after_a_cut_misses_its_pin() {
        let (_, pin) = chain(&key(), 3);
        assert_eq!(faults(chain(&key(), 5).0, pin), [Fault::Replaced(3)]);
    }

    #[test]
    fn another_teams_rows_do_not_pass() {
        let (rows, head) = chain(&ChainKey::derive(b"root", TeamId::random()), 1);
        assert_eq!(faults(rows, head), [Fault::Changed(1)]);
    }

    #[test]
    fn the_hash_of_a_known_row_never_changes() {
        let mut event = Event::new("sandbox.create", "key:a", json!({}));
        (event.id, event.time) = (Uuid::nil(), chrono::DateTime::UNIX_EPOCH);
        let hash = hex::encode(key().extend(&Link::default(), &event).hash);
        assert_eq!(
            hash,
            "ccf3d5bc2b29fa7de829055e0b7f62924a74c7b8bc45ec67e093a94b5005b520"
        );
    }
}
