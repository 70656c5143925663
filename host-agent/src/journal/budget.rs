//! Each sandbox's share of the journal, so that one cannot silence the rest.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::JournalError;

pub(super) const BURST_EVENTS: u32 = 20_000;
/// A sandbox that has spent its burst gets 500 events a second.
const EVENT_INTERVAL: Duration = Duration::from_millis(2);
pub(super) const MAX_UNSHIPPED_BYTES_EACH: usize = 8 << 20;
const MAX_UNSHIPPED_BYTES: usize = 4 << 30;
/// Refusals are themselves recorded, as a count, no more often than this.
const NOTICE_INTERVAL: Duration = Duration::from_secs(10);

/// Bytes by sandbox.
pub(super) type Charges = HashMap<String, usize>;

pub(super) struct Refusal {
    pub error: JournalError,
    /// How many actions were refused since the last notice, if one is due.
    pub to_report: Option<u64>,
}

struct Rate {
    /// When the events so far would have ended, had they come at the steady rate.
    paid_until: Instant,
    refused: u64,
    next_notice: Instant,
}

#[derive(Default)]
pub(super) struct Budgets {
    rates: HashMap<String, Rate>,
    unshipped: Charges,
    unshipped_total: usize,
}

impl Budgets {
    pub fn admit(&mut self, sandbox: &str, now: Instant) -> Result<(), Refusal> {
        if self.unshipped_total >= MAX_UNSHIPPED_BYTES {
            let (error, to_report) = (JournalError::Full, None);
            return Err(Refusal { error, to_report });
        }
        let rate = self.rates.entry(sandbox.to_owned()).or_insert(Rate {
            paid_until: now,
            refused: 0,
            next_notice: now,
        });
        let paid_until = rate.paid_until.max(now) + EVENT_INTERVAL;
        let unshipped = self.unshipped.get(sandbox).copied().unwrap_or(0);
        if paid_until <= now + EVENT_INTERVAL * BURST_EVENTS && unshipped < MAX_UNSHIPPED_BYTES_EACH
        {
            rate.paid_until = paid_until;
            return Ok(());
        }
        rate.refused += 1;
        let to_report = (now >= rate.next_notice).then(|| {
            rate.next_notice = now + NOTICE_INTERVAL;
            std::mem::take(&mut rate.refused)
        });
        let error = JournalError::OverBudget;
        Err(Refusal { error, to_report })
    }

    pub fn charge(&mut self, segment: &mut Charges, sandbox: &str, bytes: usize) {
        for charges in [segment, &mut self.unshipped] {
            *charges.entry(sandbox.to_owned()).or_default() += bytes;
        }
        self.unshipped_total += bytes;
    }

    pub fn release(&mut self, segment: Charges) {
        for (sandbox, bytes) in segment {
            self.unshipped_total -= bytes;
            let left = self.unshipped.remove(&sandbox).unwrap_or(bytes) - bytes;
            if left > 0 {
                self.unshipped.insert(sandbox, left);
            }
        }
    }

    pub fn forget(&mut self, sandbox: &str) {
        self.rates.remove(sandbox);
    }
}
