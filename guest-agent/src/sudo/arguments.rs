//! Reads sudo's command line, and works out what to ask PID 1 for.

use std::collections::VecDeque;

use super::{Order, split_assignment};
use crate::accounts::Account;
use crate::agent::DEFAULT_PATH;
use crate::failure::{Failure, Result};

pub const USAGE: &str = "\
usage: sudo [-EHknS] [-u user] [-g group] [--preserve-env[=list]] [VAR=value] [--] command ...
       sudo [options] -i|-s [command ...]
       sudo -k|-K|-l|-v";

/// What passes without `-E`, besides the `LC_` family.
const KEPT_VARIABLES: [&str; 9] = [
    "COLORTERM",
    "DISPLAY",
    "HOSTNAME",
    "LANG",
    "LANGUAGE",
    "LS_COLORS",
    "TERM",
    "TZ",
    "XAUTHORITY",
];
const LONG_OPTIONS: [(&str, char); 16] = [
    ("askpass", 'A'),
    ("group", 'g'),
    ("help", 'h'),
    ("list", 'l'),
    ("login", 'i'),
    ("non-interactive", 'n'),
    ("preserve-env", 'E'),
    ("prompt", 'p'),
    ("remove-timestamp", 'K'),
    ("reset-timestamp", 'k'),
    ("set-home", 'H'),
    ("shell", 's'),
    ("stdin", 'S'),
    ("user", 'u'),
    ("validate", 'v'),
    ("version", 'V'),
];

type Word = Vec<u8>;

#[derive(Debug, Default, PartialEq)]
pub enum Mode {
    #[default]
    Run,
    Shell,
    Login,
    /// Only asks whether sudo is allowed.
    Check,
    Help,
    Version,
}

#[derive(Debug, Default)]
pub struct Arguments {
    pub mode: Mode,
    user: Option<String>,
    group: Option<String>,
    keep_all: bool,
    keep: Vec<String>,
    set_home: bool,
    forget_password: bool,
    assignments: Vec<Word>,
    command: Vec<Word>,
}

impl Arguments {
    pub fn parse(mut words: VecDeque<Word>) -> Result<Self> {
        let mut arguments = Self::default();
        while let Some(word) = words.pop_front() {
            let text = String::from_utf8_lossy(&word);
            if text == "--" {
                break;
            } else if let Some(long) = text.strip_prefix("--") {
                arguments.take_long(long, &mut words)?;
            } else if let Some(letters) = text.strip_prefix('-') {
                arguments.take_letters(letters, &mut words)?;
            } else if split_assignment(&word).is_some_and(|(name, _)| !name.contains(&b'/')) {
                arguments.assignments.push(word);
            } else {
                words.push_front(word);
                break;
            }
        }
        arguments.command = words.into();
        if arguments.mode == Mode::Run && arguments.command.is_empty() {
            if !arguments.forget_password {
                return Err(Failure::invalid(format!("no command given\n{USAGE}")));
            }
            arguments.mode = Mode::Check;
        }
        Ok(arguments)
    }

    fn take_long(&mut self, option: &str, rest: &mut VecDeque<Word>) -> Result<()> {
        let (name, value) = option.split_once('=').unwrap_or((option, ""));
        match LONG_OPTIONS.iter().find(|(long, _)| *long == name) {
            Some((_, 'E')) if !value.is_empty() => {
                self.keep.extend(value.split(',').map(Into::into))
            }
            Some((_, letter @ ('g' | 'p' | 'u'))) => self.take_value(*letter, value, rest)?,
            Some((_, letter)) if value.is_empty() => self.take_flag(*letter)?,
            _ => return Err(unknown(&format!("--{option}"))),
        }
        Ok(())
    }

    fn take_letters(&mut self, letters: &str, rest: &mut VecDeque<Word>) -> Result<()> {
        for (index, letter) in letters.char_indices() {
            if matches!(letter, 'g' | 'p' | 'u') {
                return self.take_value(letter, &letters[index + 1..], rest);
            }
            self.take_flag(letter)?;
        }
        Ok(())
    }

    fn take_value(&mut self, letter: char, joined: &str, rest: &mut VecDeque<Word>) -> Result<()> {
        let missing = || Failure::invalid(format!("option -{letter} needs a value"));
        let value = match joined {
            "" => String::from_utf8_lossy(&rest.pop_front().ok_or_else(missing)?).into_owned(),
            _ => joined.into(),
        };
        // `#1000` is sudo's way to give a number.
        let name = Some(value.trim_start_matches('#').into());
        match letter {
            'u' => self.user = name,
            'g' => self.group = name,
            _ => {}
        }
        Ok(())
    }

    fn take_flag(&mut self, letter: char) -> Result<()> {
        match letter {
            'E' => self.keep_all = true,
            'H' => self.set_home = true,
            'i' => self.mode = Mode::Login,
            's' => self.mode = Mode::Shell,
            'l' | 'v' => self.mode = Mode::Check,
            'h' => self.mode = Mode::Help,
            'V' => self.mode = Mode::Version,
            'k' | 'K' => self.forget_password = true,
            // These concern passwords, and none is ever asked for.
            'A' | 'n' | 'S' => {}
            _ => return Err(unknown(&format!("-{letter}"))),
        }
        Ok(())
    }

    /// Whom to run the command as. With only a group, that is the caller.
    pub fn target(&self, caller: &Account) -> String {
        match (&self.user, &self.group) {
            (user, Some(group)) => format!("{}:{group}", user.as_ref().unwrap_or(&caller.name)),
            (user, None) => user.as_deref().unwrap_or("root").into(),
        }
    }

    pub(super) fn order(&self, caller: &Account, target: &Account, env: &[(Word, Word)]) -> Order {
        let callers_shell = env.iter().find(|(name, _)| name == b"SHELL");
        let argv = match self.mode {
            Mode::Run => self.command.clone(),
            Mode::Login => self.through_shell(&[target.shell.as_bytes(), b"-l"]),
            Mode::Shell => self.through_shell(&[
                callers_shell.map_or(caller.shell.as_bytes(), |(_, shell)| shell)
            ]),
            Mode::Check | Mode::Help | Mode::Version => Vec::new(),
        };
        Order {
            user: self.target(caller),
            env: self.environment(caller, target, env, &argv),
            argv,
            at_home: self.mode == Mode::Login,
        }
    }

    fn through_shell(&self, shell: &[&[u8]]) -> Vec<Word> {
        let mut argv: Vec<Word> = shell.iter().map(|word| word.to_vec()).collect();
        if !self.command.is_empty() {
            let words: Vec<Word> = self.command.iter().map(|word| shell_word(word)).collect();
            argv.extend([b"-c".into(), words.join(&b' ')]);
        }
        argv
    }

    fn environment(
        &self,
        caller: &Account,
        target: &Account,
        env: &[(Word, Word)],
        argv: &[Word],
    ) -> Vec<Word> {
        let assign = |name: &[u8], value: &[u8]| [name, b"=", value].concat();
        let inherit = |wanted: &dyn Fn(&str) -> bool| -> Vec<Word> {
            let kept = env
                .iter()
                .filter(|(name, _)| wanted(&String::from_utf8_lossy(name)));
            kept.map(|(name, value)| assign(name, value)).collect()
        };
        let keep_all = self.keep_all && self.mode != Mode::Login;
        let mut layers = vec![
            assign(b"HOME", target.home.as_bytes()),
            assign(b"SHELL", target.shell.as_bytes()),
        ];
        layers.extend(inherit(&|name| match name {
            "HOME" => keep_all && !self.set_home,
            _ => keep_all || name.starts_with("LC_") || KEPT_VARIABLES.contains(&name),
        }));
        layers.extend([
            assign(b"PATH", DEFAULT_PATH.as_bytes()),
            assign(b"USER", target.name.as_bytes()),
            assign(b"LOGNAME", target.name.as_bytes()),
            assign(b"SUDO_USER", caller.name.as_bytes()),
            assign(b"SUDO_UID", caller.uid.to_string().as_bytes()),
            assign(b"SUDO_GID", caller.gid.to_string().as_bytes()),
            assign(b"SUDO_COMMAND", argv.first().map_or(&[], Vec::as_slice)),
        ]);
        layers.extend(inherit(&|name| self.keep.iter().any(|kept| kept == name)));
        layers.extend(self.assignments.clone());
        layers
    }
}

fn unknown(option: &str) -> Failure {
    Failure::invalid(format!(
        "option {option} is not supported in a sandbox\n{USAGE}"
    ))
}

/// Keeps the word one word. As in the usual sudo, `$` is left for the shell to expand.
fn shell_word(word: &[u8]) -> Word {
    if word.is_empty() {
        return b"''".into();
    }
    let mut escaped = Vec::new();
    for &byte in word {
        match byte {
            b'\n' => escaped.extend(b"'\n'"),
            b'_' | b'-' | b'$' | 0x80.. => escaped.push(byte),
            _ if byte.is_ascii_alphanumeric() => escaped.push(byte),
            _ => escaped.extend([b'\\', byte]),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::accounts::Accounts;

    fn order(line: &str) -> Result<Order> {
        let arguments = Arguments::parse(line.split_whitespace().map(Word::from).collect())?;
        let accounts = Accounts::sample();
        let caller = accounts.find("user")?;
        let target = accounts.find(&arguments.target(&caller))?;
        let env = [
            ("HOME", "/home/user"),
            ("PATH", "/mine"),
            ("TOKEN", "t"),
            ("LC_ALL", "C"),
        ];
        Ok(arguments.order(
            &caller,
            &target,
            &env.map(|(name, value)| (name.into(), value.into())),
        ))
    }

    fn variable(line: &str, name: &str) -> Option<String> {
        let env = order(line).unwrap().env;
        let env: HashMap<_, _> = env
            .iter()
            .filter_map(|word| split_assignment(word))
            .collect();
        env.get(name.as_bytes())
            .map(|value| String::from_utf8_lossy(value).into())
    }

    #[test]
    fn options_end_at_the_command() {
        for (line, user, argv) in [
            ("ls -u x", "root", "ls -u x"),
            ("-nHu other A=1 -k -- -x B=2", "other", "-x B=2"),
            ("-uother id", "other", "id"),
            ("--user=#1001 --group staff id", "1001:staff", "id"),
            ("-g staff ./a=b", "user:staff", "./a=b"),
            ("-i", "root", "/bin/bash -l"),
            ("-s echo a;b $HOME", "root", r"/bin/bash -c echo a\;b $HOME"),
            ("-v", "root", ""),
            ("-k", "root", ""),
        ] {
            let order = order(line).unwrap();
            assert_eq!(order.user, user, "{line}");
            assert_eq!(
                String::from_utf8_lossy(&order.argv.join(&b' ')),
                argv,
                "{line}"
            );
        }
    }

    #[test]
    fn what_is_not_understood_is_refused() {
        for line in [
            "",
            "-n",
            "-u",
            "-X ls",
            "--chroot=/ ls",
            "--login=x",
            "-u ghost ls",
        ] {
            assert!(order(line).is_err(), "{line}");
        }
    }

    #[test]
    fn variables_are_reset_unless_asked_for() {
        for (line, name, value) in [
            ("env", "TOKEN", None),
            ("env", "LC_ALL", Some("C")),
            ("env", "HOME", Some("/root")),
            ("env", "SUDO_USER", Some("user")),
            ("-E env", "TOKEN", Some("t")),
            ("-E env", "HOME", Some("/home/user")),
            ("-E env", "PATH", Some(DEFAULT_PATH)),
            ("-EH env", "HOME", Some("/root")),
            ("--preserve-env=PATH,X env", "PATH", Some("/mine")),
            ("--preserve-env=PATH env", "TOKEN", None),
            ("HOME=/x env", "HOME", Some("/x")),
        ] {
            assert_eq!(variable(line, name).as_deref(), value, "{line}: {name}");
        }
    }
}
