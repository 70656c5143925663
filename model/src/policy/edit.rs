//! `policy allow HOST` and `policy deny HOST`: edits that keep a file's comments and layout.

use toml_edit::{Array, ArrayOfTables, DocumentMut, Item, Table, TableLike, Value, value};

use super::preset::expand;
use super::team::BYTE_ORDER_MARK;
use super::{Action, EgressRules, Entry, HostPattern, PolicyError, Preset, Rule, TeamPolicy};

/// Adds a host or a preset to `default`, and removes a rule that denies exactly that host.
pub fn allow_host(text: &str, host: &str) -> Result<String, PolicyError> {
    let entry: Entry = host.parse().map_err(PolicyError::general)?;
    edit(text, |current, egress| {
        if let Entry::Hosts(hosts) = &entry {
            check_ceiling(current, hosts)?;
            remove_denials(current, egress, hosts);
        }
        if !current.default.contains(&entry) {
            append(default_list(current, egress)?, entry.to_string());
        }
        Ok(())
    })
}

/// Removes a host or a preset from `default`. A host also gets a `deny` rule ahead of all others,
/// since a wildcard, a preset or a sandbox's own list may still grant it.
pub fn deny_host(text: &str, host: &str) -> Result<String, PolicyError> {
    let entry: Entry = host.parse().map_err(PolicyError::general)?;
    edit(text, |current, egress| {
        if current.default.contains(&entry) {
            let list = default_list(current, egress)?;
            for (index, listed) in current.default.iter().enumerate().rev() {
                if *listed == entry {
                    remove(list, index);
                }
            }
        }
        if let Entry::Hosts(hosts) = &entry
            && !current
                .rules
                .first()
                .is_some_and(|rule| denies(rule, hosts))
        {
            prepend_denial(egress, hosts);
        }
        Ok(())
    })
}

fn edit(
    text: &str,
    change: impl FnOnce(&EgressRules, &mut dyn TableLike) -> Result<(), PolicyError>,
) -> Result<String, PolicyError> {
    let current = TeamPolicy::parse(text)?;
    let plain = text.trim_start_matches(BYTE_ORDER_MARK);
    let mut document: DocumentMut = plain.parse().map_err(PolicyError::general)?;
    let egress = document.entry("egress").or_insert(toml_edit::table());
    // Only an ordinary table can hold `[[egress.rules]]`.
    if let Some(inline) = egress.as_inline_table() {
        *egress = Item::Table(inline.clone().into_table());
    }
    let unexpected = || PolicyError::general("`egress` is not a table");
    change(
        &current.egress,
        egress.as_table_like_mut().ok_or_else(unexpected)?,
    )?;

    let mut edited = document.to_string();
    if text.contains("\r\n") {
        edited = edited.replace("\r\n", "\n").replace('\n', "\r\n");
    }
    TeamPolicy::parse(&edited)?;
    Ok(edited)
}

fn check_ceiling(current: &EgressRules, hosts: &HostPattern) -> Result<(), PolicyError> {
    // The registries are known only once a host has reported them.
    let unknown = current.ceiling.contains(&Entry::Preset(Preset::Registries));
    let ceiling = expand(&current.ceiling, &[]);
    if ceiling.iter().any(|limit| limit.admits(hosts)) {
        return Ok(());
    }
    let proviso = if unknown {
        ", unless it is one of @registries"
    } else {
        ""
    };
    Err(PolicyError::general(format!(
        "{hosts} is above the team's egress ceiling{proviso}; add it to `ceiling` with \
         `berth policy apply` first"
    )))
}

/// The `default` list, written out if the file left it implicit.
fn default_list<'a>(
    current: &EgressRules,
    egress: &'a mut dyn TableLike,
) -> Result<&'a mut Array, PolicyError> {
    let implicit: Array = current.default.iter().map(Entry::to_string).collect();
    let list = egress.entry("default").or_insert(value(implicit));
    list.as_array_mut()
        .ok_or_else(|| PolicyError::general("`egress.default` is not a list"))
}

/// In a list with one entry a line, a comment after the last entry stays beside it.
fn append(list: &mut Array, entry: String) {
    let trailing = list.trailing().as_str().unwrap_or_default().to_owned();
    match trailing.rsplit_once('\n') {
        Some((comments, closing_indent)) => {
            let prefix = list
                .iter()
                .last()
                .and_then(|last| last.decor().prefix()?.as_str());
            let indent = prefix.and_then(|prefix| prefix.rsplit_once('\n'));
            let indent = indent.map_or("    ", |(_, indent)| indent);
            list.push_formatted(Value::from(entry).decorated(format!("{comments}\n{indent}"), ""));
            list.set_trailing(format!("\n{closing_indent}"));
        }
        None => list.push(entry),
    }
}

/// The comment beside an entry is stored in front of the next one, so it is handed on.
fn remove(list: &mut Array, index: usize) {
    let removed = list.remove(index);
    let before = removed.decor().prefix().and_then(|prefix| prefix.as_str());
    let before = before.unwrap_or_default();
    match (list.get_mut(index), before.rsplit_once('\n')) {
        (Some(next), _) => next.decor_mut().set_prefix(before),
        (None, Some((comments, _))) => list.set_trailing(format!("{comments}\n")),
        (None, None) => {}
    }
}

fn denies(rule: &Rule, hosts: &HostPattern) -> bool {
    rule.action == Action::Deny && rule.covers_every_request() && rule.host == *hosts
}

fn remove_denials(current: &EgressRules, egress: &mut dyn TableLike, hosts: &HostPattern) {
    let mut kept = current.rules.iter().map(|rule| !denies(rule, hosts));
    match egress.get_mut("rules") {
        Some(Item::ArrayOfTables(rules)) => rules.retain(|_| kept.next().unwrap_or(true)),
        Some(Item::Value(Value::Array(rules))) => rules.retain(|_| kept.next().unwrap_or(true)),
        _ => {}
    }
}

fn prepend_denial(egress: &mut dyn TableLike, hosts: &HostPattern) {
    let mut rule = Table::new();
    rule["host"] = value(hosts.to_string());
    rule["action"] = value(Action::Deny.as_str());
    let no_rules = Item::ArrayOfTables(ArrayOfTables::new());
    match egress.entry("rules").or_insert(no_rules) {
        Item::ArrayOfTables(rules) => {
            // Tables are printed in the order of their positions in the file.
            rule.set_position(rules.get(0).and_then(Table::position));
            *rules = std::iter::once(rule).chain(rules.clone()).collect();
        }
        Item::Value(Value::Array(rules)) => rules.insert(0, rule.into_inline_table()),
        _ => {}
    }
}
