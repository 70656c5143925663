//! Files that a user's tools run without being asked to. The list helps a reviewer and is no
//! boundary: any source file runs once its tests do.

use berth_proto::changes::fold;

/// Why, and the names. One that ends in `/` is a folder, and `*` stands for a start or an end.
const KINDS: [(&str, &str); 6] = [
    (
        "CI runs it",
        ".github/ .gitlab/ .gitlab-ci.yml .circleci/ .buildkite/ .forgejo/ .gitea/ .woodpecker* \
         .woodpecker/ .ci/ .travis.yml .drone.yml jenkinsfile* azure-pipelines* \
         bitbucket-pipelines.yml cloudbuild.* appveyor.yml",
    ),
    (
        "an editor or an agent acts on it",
        ".vscode/ .idea/ .zed/ .devcontainer/ .devcontainer.json *.code-workspace .dir-locals.el \
         .exrc .vimrc .nvim* .claude/ .codex/ .cursor/ .gemini/ .factory/ .opencode/ .mcp.json \
         opencode.json* claude.md agents.md gemini.md .cursorrules eslint.config.* .eslintrc* \
         prettier.config.* .prettierrc*",
    ),
    (
        "git acts on it",
        ".husky/ .githooks/ .git-hooks/ .pre-commit-config.yaml lefthook* .lefthook* \
         .lintstagedrc* .gitattributes .gitmodules .gitconfig .lfsconfig",
    ),
    (
        "a shell runs it",
        ".envrc .env .env.* mise.toml .mise.toml .tool-versions .bashrc .bash_profile .profile \
         .zshrc .zshenv .gdbinit .lldbinit",
    ),
    (
        "an install runs it, or what it names",
        "package.json package-lock.json yarn.lock pnpm-lock.yaml pnpm-workspace.yaml .npmrc \
         .yarnrc* .yarn/ .pnpmfile.* binding.gyp node_modules/ setup.py setup.cfg pyproject.toml \
         requirements* pipfile *.pth sitecustomize.py usercustomize.py gemfile *.gemspec \
         composer.json install.* *.nix",
    ),
    (
        "a build or a test run executes it",
        "makefile gnumakefile *.mk justfile taskfile.* rakefile cmakelists.txt *.cmake configure \
         meson.build build.rs cargo.toml .cargo/ rust-toolchain* *.gradle *.gradle.kts gradlew \
         pom.xml .mvn/ *.csproj *.props *.targets dockerfile* docker-compose* compose.y* \
         vagrantfile conftest.py tox.ini noxfile.py *.config.js *.config.mjs *.config.cjs \
         *.config.ts *.bzl",
    ),
];

pub(super) fn reason(path: &str, is_executable: bool) -> Option<&'static str> {
    let names: Vec<_> = path.split('/').map(fold).collect();
    let last = names.last()?;
    let matches = |pattern: &str| {
        // The last name too, since a symlink can stand in for a folder.
        if let Some(folder) = pattern.strip_suffix('/') {
            return names.iter().any(|name| name == folder);
        }
        match pattern.split_once('*') {
            Some((start, end)) => last.starts_with(start) && last.ends_with(end),
            None => last == pattern,
        }
    };
    let kind = KINDS
        .iter()
        .find(|(_, patterns)| patterns.split(' ').any(matches));
    kind.map(|(why, _)| *why)
        .or(is_executable.then_some("it is executable"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_that_run_by_themselves_are_flagged_in_any_case() {
        assert_eq!(reason(".GitHub/workflows/a.yml", false), Some("CI runs it"));
        for path in ["web/package.json", ".vscode", "Makefile", "a/x.pth"] {
            assert!(reason(path, false).is_some(), "{path}");
        }
        assert_eq!(reason("src/main.rs", false), None);
        assert_eq!(reason("tool", true), Some("it is executable"));
    }
}
