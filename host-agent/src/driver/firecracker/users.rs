//! Gives each VM a user ID that no other VM on this machine has, in any installation.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::Path;

/// A claim is a symbolic link here, from the ID to the holder's record of it.
pub const CLAIMS: &str = "/run/berth-vm-users";
const USER_IDS: u32 = 65_536;

/// Writes each candidate to `record` before claiming it, so that a crash leaks no claim.
pub fn claim(claims: &Path, first: u32, record: &Path) -> io::Result<u32> {
    fs::create_dir_all(claims)?;
    let start = rand::random_range(0..USER_IDS);
    let offsets = (start..USER_IDS).chain(0..start);
    // The last ID of all means "no change" to the kernel.
    let users = offsets.map(|offset| first.saturating_add(offset));
    for user in users.filter(|user| *user != u32::MAX) {
        fs::write(record, user.to_string())?;
        match symlink(record, claims.join(user.to_string())) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            result => return result.map(|()| user),
        }
    }
    Err(io::Error::other("every user ID for VMs is taken"))
}

pub fn recorded(record: &Path) -> Option<u32> {
    fs::read_to_string(record).ok()?.parse().ok()
}

/// Repeatable.
pub fn release(claims: &Path, record: &Path) -> io::Result<()> {
    let Some(user) = recorded(record) else {
        return Ok(());
    };
    let claim = claims.join(user.to_string());
    match fs::read_link(&claim) {
        Ok(holder) if holder == record => fs::remove_file(claim),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_has_one_holder_and_only_that_holder_frees_it() {
        let folder = tempfile::tempdir().unwrap();
        let [claims, a, b, c] = ["claims", "a", "b", "c"].map(|name| folder.path().join(name));
        let only_two = u32::MAX - 2;
        let first = claim(&claims, only_two, &a).unwrap();
        assert_ne!(claim(&claims, only_two, &b).unwrap(), first);
        claim(&claims, only_two, &c).unwrap_err();

        release(&claims, &c).unwrap();
        claim(&claims, only_two, &c).unwrap_err();

        release(&claims, &a).unwrap();
        assert_eq!(claim(&claims, only_two, &c).unwrap(), first);
        release(&claims, &a).unwrap();
        assert_eq!(fs::read_dir(claims).unwrap().count(), 2);
    }
}
