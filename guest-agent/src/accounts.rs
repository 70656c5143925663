//! Users and groups, read from the guest's own files: glibc's look-ups would load shared libraries.

use std::fs::File;
use std::io::{self, Read};

use berth_proto::guest::ErrorCode;

use crate::failure::{Failure, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// All its groups, `gid` first.
    pub groups: Vec<u32>,
    pub home: String,
    pub shell: String,
}

impl Account {
    pub fn variables(&self) -> [(String, String); 3] {
        [
            ("HOME".into(), self.home.clone()),
            ("USER".into(), self.name.clone()),
            ("LOGNAME".into(), self.name.clone()),
        ]
    }
}

/// Read anew for each call, since commands add users.
pub struct Accounts {
    passwd: String,
    group: String,
}

struct User<'a> {
    name: &'a str,
    uid: u32,
    gid: u32,
    home: &'a str,
    shell: &'a str,
}

struct Group<'a> {
    name: &'a str,
    gid: u32,
    members: &'a str,
}

/// Like `fs::read` with half the system calls, since every command waits for these.
fn read_small(path: &str) -> io::Result<Vec<u8>> {
    const USUAL_BYTES: usize = 8 << 10;
    let (mut file, mut content) = (File::open(path)?, vec![0; USUAL_BYTES]);
    match file.read(&mut content)? {
        USUAL_BYTES => drop(file.read_to_end(&mut content)?),
        length => content.truncate(length),
    }
    Ok(content)
}

impl Accounts {
    pub fn load() -> Self {
        let read =
            |path| String::from_utf8_lossy(&read_small(path).unwrap_or_default()).into_owned();
        Self {
            passwd: read("/etc/passwd"),
            group: read("/etc/group"),
        }
    }

    /// Takes what a Dockerfile's `USER` takes: a name or number, then optionally `:group`.
    pub fn find(&self, spec: &str) -> Result<Account> {
        let unknown = |kind: &str, name: &str| {
            let message = format!("the sandbox has no {kind} named {name:?}");
            Failure::new(ErrorCode::UnknownUser, message)
        };
        let (name, group) = spec.split_once(':').unwrap_or((spec, ""));
        let user = self.user(name).ok_or_else(|| unknown("user", name))?;
        let gid = match group {
            "" => user.gid,
            _ => self.gid(group).ok_or_else(|| unknown("group", group))?,
        };
        let mut groups = vec![gid];
        groups.extend(
            self.groups()
                .filter(|group| group.gid != gid)
                .filter(|group| group.members.split(',').any(|member| member == user.name))
                .map(|group| group.gid),
        );
        let or = |value: &str, default: &str| if value.is_empty() { default } else { value }.into();
        Ok(Account {
            name: user.name.into(),
            uid: user.uid,
            gid,
            groups,
            home: or(user.home, "/"),
            shell: or(user.shell, "/bin/sh"),
        })
    }

    pub fn gid(&self, name: &str) -> Option<u32> {
        let listed = self.groups().find(|group| group.name == name);
        listed.map(|group| group.gid).or_else(|| parse_id(name))
    }

    pub fn user_name(&self, uid: u32) -> String {
        let user = self.users().find(|user| user.uid == uid);
        user.map_or_else(|| uid.to_string(), |user| user.name.into())
    }

    pub fn group_name(&self, gid: u32) -> String {
        let group = self.groups().find(|group| group.gid == gid);
        group.map_or_else(|| gid.to_string(), |group| group.name.into())
    }

    fn user<'a>(&'a self, name: &'a str) -> Option<User<'a>> {
        if let Some(user) = self.users().find(|user| user.name == name) {
            return Some(user);
        }
        // Root must stay reachable, to repair a damaged /etc/passwd.
        let uid = if name == "root" { 0 } else { parse_id(name)? };
        let unlisted = User {
            name,
            uid,
            gid: uid,
            home: "",
            shell: "",
        };
        Some(
            self.users()
                .find(|user| user.uid == uid)
                .unwrap_or(unlisted),
        )
    }

    fn users(&self) -> impl Iterator<Item = User<'_>> {
        self.passwd.lines().filter_map(|line| {
            let mut fields = line.split(':');
            Some(User {
                name: fields.next()?,
                uid: parse_id(fields.nth(1)?)?,
                gid: parse_id(fields.next()?)?,
                home: fields.nth(1)?,
                shell: fields.next().unwrap_or_default(),
            })
        })
    }

    fn groups(&self) -> impl Iterator<Item = Group<'_>> {
        self.group.lines().filter_map(|line| {
            let mut fields = line.split(':');
            Some(Group {
                name: fields.next()?,
                gid: parse_id(fields.nth(1)?)?,
                members: fields.next().unwrap_or_default(),
            })
        })
    }
}

/// To the kernel the highest ID means "leave as is", which would leave a process root.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

#[cfg(test)]
impl Accounts {
    pub fn sample() -> Self {
        Self {
            passwd: "root:x:0:0:root:/root:/bin/bash\nbroken\n\
                     user:x:1000:1000::/home/user:/bin/bash\n\
                     other:x:1001:1001::/home/other:\n\
                     wraps:x:4294967295:1::/:/bin/sh\n"
                .into(),
            group: "root:x:0:\nsudo:x:27:admin,user\nuser:x:1000:user\nstaff:x:50:username\n"
                .into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_has_the_groups_that_list_it() {
        let account = Accounts::sample().find("user").unwrap();
        assert_eq!((account.uid, account.groups), (1000, vec![1000, 27]));
        assert_eq!(account.home, "/home/user");
    }

    #[test]
    fn numbers_and_groups_work_as_in_a_dockerfile() {
        let accounts = Accounts::sample();
        assert_eq!(accounts.find("1000").unwrap().name, "user");
        assert_eq!(accounts.find("user:staff").unwrap().gid, 50);
        let unlisted = accounts.find("4242:7").unwrap();
        assert_eq!((unlisted.uid, unlisted.gid), (4242, 7));
        assert_eq!(unlisted.home, "/");
    }

    #[test]
    fn unknown_names_and_the_id_that_keeps_root_are_refused() {
        for spec in [
            "ghost",
            "user:ghosts",
            "wraps",
            "4294967295",
            "-1",
            "broken",
        ] {
            let failure = Accounts::sample().find(spec).unwrap_err();
            assert_eq!(failure.code, ErrorCode::UnknownUser, "{spec}");
        }
    }
}
