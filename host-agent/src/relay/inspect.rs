//! Decides, without I/O, whether a call may enter a guest, and what is recorded of it.

use berth_model::policy::SandboxPolicy;
use berth_proto::guest::{Request, Selector, request::Call, selector::By};
use serde_json::{Value, json};

/// How a call goes on once it is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// The guest owes its answers promptly.
    Prompt,
    /// Either side may be silent for as long as it likes.
    Lasting,
    /// Lasting, and the guest's `end` closes only its own direction.
    Tunnel,
}

#[derive(Debug, PartialEq)]
pub struct Inspection {
    /// The audit event's kind and detail. Calls that only look around have none.
    pub event: Option<(&'static str, Value)>,
    pub refusal: Option<String>,
    pub flow: Flow,
    /// Set if what the caller sends is a process's input: the detail that names the process.
    pub input_to: Option<Value>,
}

pub fn inspect(request: &Request, policy: &SandboxPolicy) -> Inspection {
    let call = request.call.as_ref();
    let refusal = refusal(request, policy);
    let unremarkable = || refusal.as_ref().map(|_| ("guest.call", json!({})));
    let mut event = call.and_then(describe).or_else(unremarkable);
    if let Some((_, detail)) = &mut event {
        if !request.user.is_empty() {
            detail["user"] = json!(request.user);
        }
        if let Some(reason) = &refusal {
            detail["reason"] = json!(reason);
        }
    }
    Inspection {
        event,
        refusal,
        flow: call.map_or(Flow::Prompt, flow),
        input_to: call.and_then(input_to),
    }
}

fn refusal(request: &Request, policy: &SandboxPolicy) -> Option<String> {
    let reason = match &request.call {
        None => "this host does not know that call",
        Some(
            Call::Ping(_)
            | Call::Claim(_)
            | Call::Trust(_)
            | Call::Sync(_)
            | Call::ExportChanges(_)
            | Call::ImportChanges(_)
            | Call::MountVolumes(_),
        ) => "that call is the host's own",
        // Only the guest knows which other names have ID 0, and it refuses those. `USER:GROUP`
        // would hand out root's groups.
        _ if policy.root_denied() && (request.user == "root" || request.user.contains(':')) => {
            "the team's policy does not allow root, or a choice of group, in sandboxes"
        }
        Some(Call::Start(start)) => {
            let command = start.command.clone().unwrap_or_default();
            let refused = policy.allows_command(&command.program, &command.args).err();
            return refused.map(|refused| refused.to_string());
        }
        _ => return None,
    };
    Some(reason.into())
}

fn describe(call: &Call) -> Option<(&'static str, Value)> {
    Some(match call {
        Call::Start(start) => {
            let command = start.command.clone().unwrap_or_default();
            let mut detail = json!({ "program": command.program, "args": command.args });
            if !command.cwd.is_empty() {
                detail["cwd"] = json!(command.cwd);
            }
            if !command.env.is_empty() {
                // Callers put credentials in variables, so only their names are kept.
                let mut names: Vec<_> = command.env.into_keys().collect();
                names.sort();
                detail["env"] = json!(names);
            }
            match start.terminal {
                Some(_) => ("terminal.start", detail),
                None => ("command.start", detail),
            }
        }
        Call::Attach(attach) => ("command.attach", process(&attach.process)),
        Call::Signal(signal) => {
            let mut detail = process(&signal.process);
            detail["signal"] = json!(signal.signal);
            ("command.signal", detail)
        }
        Call::ReadFile(read) => ("file.read", json!({ "path": read.path })),
        Call::WriteFile(write) => ("file.write", json!({ "path": write.path })),
        Call::ReadArchive(read) => ("file.read", json!({ "path": read.path, "tree": true })),
        Call::WriteArchive(write) => ("file.write", json!({ "path": write.path, "tree": true })),
        Call::MakeDir(make) => ("file.mkdir", json!({ "path": make.path })),
        Call::Remove(remove) => ("file.remove", json!({ "path": remove.path })),
        Call::Move(moved) => (
            "file.move",
            json!({ "path": moved.source, "destination": moved.destination }),
        ),
        Call::Dial(dial) => ("port.connect", json!({ "port": dial.port })),
        _ => return None,
    })
}

fn flow(call: &Call) -> Flow {
    match call {
        Call::Dial(_) => Flow::Tunnel,
        Call::Start(_)
        | Call::Attach(_)
        | Call::SendInput(_)
        | Call::Watch(_)
        | Call::WriteFile(_)
        | Call::WriteArchive(_) => Flow::Lasting,
        _ => Flow::Prompt,
    }
}

fn input_to(call: &Call) -> Option<Value> {
    match call {
        Call::Start(start) => {
            let program = start.command.as_ref().map(|command| &command.program);
            Some(json!({ "program": program }))
        }
        Call::Attach(attach) => Some(process(&attach.process)),
        Call::SendInput(input) => Some(process(&input.process)),
        _ => None,
    }
}

fn process(selector: &Option<Selector>) -> Value {
    match selector.as_ref().and_then(|selector| selector.by.as_ref()) {
        Some(By::Pid(pid)) => json!({ "pid": pid }),
        Some(By::Tag(tag)) => json!({ "tag": tag }),
        None => json!({}),
    }
}

#[cfg(test)]
mod tests {
    use berth_proto::guest::{Claim, Command, ExportChanges, Start, Stat};

    use super::*;

    fn inspected(call: Call) -> Inspection {
        inspect(&call.into(), &SandboxPolicy::default())
    }

    #[test]
    fn the_hosts_own_calls_are_refused_and_recorded() {
        let calls = [
            Call::Claim(Claim::default()),
            Call::ExportChanges(ExportChanges {}),
        ];
        for inspection in calls.map(inspected) {
            assert_eq!(inspection.refusal.unwrap(), "that call is the host's own");
            assert_eq!(inspection.event.unwrap().0, "guest.call");
        }
    }

    #[test]
    fn a_command_is_recorded_without_the_values_of_its_variables() {
        let inspection = inspected(Call::Start(Start {
            command: Some(Command {
                program: "env".into(),
                env: [("TOKEN".into(), "hunter2".into())].into(),
                ..Command::default()
            }),
            ..Start::default()
        }));
        let detail = json!({ "program": "env", "args": [], "env": ["TOKEN"] });
        assert_eq!(inspection.event, Some(("command.start", detail)));
        assert_eq!(inspection.refusal, None);
    }

    #[test]
    fn looking_around_is_not_recorded() {
        assert_eq!(inspected(Call::Stat(Stat::default())).event, None);
    }
}
