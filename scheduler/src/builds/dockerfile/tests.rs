use super::*;

fn read(text: &str) -> Result<Recipe, Error> {
    let arguments = Pairs::from([("GIVEN".into(), "by caller".into())]);
    Recipe::from_dockerfile(text, None, &arguments)
}

fn actions(text: &str) -> Vec<Action> {
    let steps = read(text).unwrap().steps.into_iter();
    steps.map(|step| step.action).collect()
}

fn shell(script: &str) -> Action {
    let argv = ["/bin/sh", "-c", script].map(String::from).into();
    Action::Run { argv, user: None }
}

#[test]
fn the_way_a_file_was_saved_changes_nothing() {
    let plain = "FROM base\nRUN a   && b\nRUN <<EOF\nc\nEOF\n";
    for saved in [
        plain.replace('\n', "\r\n"),
        format!("\u{feff}{plain}"),
        plain.replace("RUN", "  run").replace("FROM", "From"),
        plain.replace("   &&", " \\ \n # why\n\n  &&"),
        format!("# escape=`\n{}", plain.replace("   &&", " `\n  &&")),
        plain.trim_end().to_owned(),
    ] {
        assert_eq!(
            actions(&saved),
            [shell("a   && b"), shell("c\n")],
            "{saved}"
        );
    }
}

#[test]
fn here_documents_reach_the_shell_wherever_they_stand() {
    let text = "FROM base\nRUN cat <<-'A' > a && cat << B\n\t# $x \\\n\tA\nFROM\nB\n\
                RUN echo $((1 << 2)) '<<C'\n";
    let first = "cat <<-'A' > a && cat << B\n# $x \\\nA\nFROM\nB\n";
    assert_eq!(
        actions(text),
        [shell(first), shell("echo $((1 << 2)) '<<C'")]
    );
}

#[test]
fn arguments_come_from_the_caller_their_default_or_before_from() {
    let text = "ARG NAME=base\nFROM ${NAME} AS x\nARG NAME GIVEN=unused OWN=1 UNSET\n";
    let base = read(text).unwrap().base;
    assert_eq!(base, Base::TemplateOrImage("base".into()));
    let values = [("NAME", "base"), ("GIVEN", "by caller"), ("OWN", "1")];
    let values = values.map(|(name, value)| (name.to_owned(), Word::literal(value)));
    assert_eq!(actions(text), [Action::Arg(values.into())]);
}

#[test]
fn the_entry_point_and_its_command_are_the_start_command() {
    let text = "FROM base\nCMD [\"-p\", \"80\"]\nENTRYPOINT [\"serve\"]\n\
                SHELL [\"bash\", \"-c\"]\nHEALTHCHECK --interval=5s CMD probe";
    let recipe = read(text).unwrap();
    assert_eq!(recipe.start.unwrap(), ["serve", "-p", "80"]);
    assert_eq!(recipe.ready.unwrap(), ["bash", "-c", "probe"]);
}

#[test]
fn what_is_not_supported_is_named_with_its_line() {
    for (instruction, cause) in [
        ("FROM other", "multi-stage"),
        ("ONBUILD RUN x", "ONBUILD"),
        ("RUNN x", "RUNN"),
        ("RUN --mount=type=secret x", "RUN --mount"),
        ("COPY --from=a b c", "COPY --from"),
        ("COPY a", "a source and a destination"),
        ("ADD https://a.test/b /", "address"),
        ("ENV A=1 B", "NAME=VALUE"),
        ("ENV A=\"open", "closing"),
        ("RUN <<EOF\nnever ended", "here-document"),
        ("ARG GIVEN GIVEN", "twice"),
        (&format!("SHELL [\"{}\"]", "x".repeat(5000)), "4096 bytes"),
        ("USER", "needs an argument"),
    ] {
        let text = format!("# one\nFROM \\\n base\n\n{instruction}\n");
        let error = read(&text).err().unwrap().message;
        assert!(error.contains("line 5") && error.contains(cause), "{error}");
    }
    assert!(read("# empty").err().unwrap().message.contains("no FROM"));
}
