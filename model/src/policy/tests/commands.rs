use super::*;

fn run(script: &str) -> Result<(), CommandRefused> {
    let arguments = ["-l", "-c", script].map(str::to_owned);
    policy("[sandbox]\ncommands = ['git', 'echo', 'bash']").allows_command("/bin/bash", &arguments)
}

#[test]
fn a_wrapped_script_may_use_listed_programs() {
    for script in [
        "git status",
        "cd /repo && A=1 /usr/bin/git log 2>&1 | echo 'rm; $(x)' # it's fine; rm",
        "echo \"a; rm\" a\\;rm &>/dev/null",
        "bash -c 'git status'",
    ] {
        assert_eq!(run(script), Ok(()), "{script}");
    }
}

#[test]
fn an_unlisted_program_is_found_anywhere_in_a_script() {
    for script in [
        "rm x",
        "git status; rm x",
        "git status\nrm x",
        "echo a & rm x",
        "echo a || (rm x)",
        "echo <(rm x)",
        "echo ''#; rm x",
        "echo \\>& rm x",
        "A=1 'r'm x",
        "sh -ec 'rm x'",
    ] {
        assert_eq!(
            run(script),
            Err(CommandRefused::Unlisted("rm".into())),
            "{script}"
        );
    }
    assert_eq!(
        run("/tmp/git"),
        Err(CommandRefused::Unlisted("/tmp/git".into()))
    );
}

#[test]
fn a_script_that_cannot_be_read_is_refused() {
    for script in [
        "echo $(rm x)",
        "echo \"`rm x`\"",
        "echo 'open",
        "echo <<E\nE",
        "rm \\",
    ] {
        assert!(
            matches!(run(script), Err(CommandRefused::Unreadable(_))),
            "{script}"
        );
    }
}

#[test]
fn without_a_list_everything_runs_and_with_an_empty_one_nothing() {
    assert_eq!(policy("").allows_command("rm", &[]), Ok(()));
    assert!(
        policy("[sandbox]\ncommands = []")
            .allows_command("bash", &[])
            .is_err()
    );
}
