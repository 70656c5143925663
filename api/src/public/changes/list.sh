#!/bin/bash
# Runs in a sandbox's copy of a user's folder, and prints what changed in git's raw form.
# Usage: list.sh BASELINE START_REF files|all|commits|advance [ID]
set -euo pipefail
baseline=$1 start=$2 applied=refs/berth/applied
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1

# The baseline has its own index, so nothing that the agent does with git hides a change.
enter_baseline() {
  export GIT_DIR=$baseline GIT_WORK_TREE=.
  exec 9>"$baseline/busy"
  flock 9
  # Left by a run that was killed.
  rm -f "$baseline/index.lock"
  base=$(git rev-parse --quiet --verify "$applied" || echo "$start")
}

# Git skips a repository within the copy unless the index has a file in it.
open_nested_repositories() {
  local empty nested
  empty=$(git hash-object -w /dev/null)
  for _ in 1 2 3 4 5 6 7 8; do
    git ls-files -z --others --exclude-standard >"$baseline/others"
    grep -az '/$' "$baseline/others" >"$baseline/nested" || break
    mapfile -d '' nested <"$baseline/nested"
    printf "100644 $empty\t%s.berth-absent\0" "${nested[@]}" | git update-index -z --index-info
  done
}

files() {
  git read-tree --reset "$1"
  open_nested_repositories
  git add --all
  git diff-index --cached -z -M "$1"
}

commits() {
  local commit previous=$start
  for commit in $(git rev-list --reverse --first-parent "$start..HEAD"); do
    git log -1 -z --no-show-signature --format='commit%x00%an%x00%ae%x00%at%x00%B' "$commit"
    git diff-tree -r -z -M "$previous" "$commit"
    previous=$commit
  done
}

# What the user has applied is no longer a change.
advance() {
  export GIT_INDEX_FILE=$baseline/advancing
  rm -f "$GIT_INDEX_FILE.lock"
  git read-tree "$base"
  git update-index -z --index-info <"$baseline/taken/$1"
  git update-ref "$applied" "$(git write-tree)"
  rm "$baseline/taken/$1"
}

case $3 in
  files) enter_baseline; files "$base" ;;
  all) enter_baseline; files "$start" ;;
  commits) commits ;;
  advance) enter_baseline; advance "$4" ;;
esac </dev/null
