#!/usr/bin/env bash
# Fuzzes each target in turn, as root and without a network. `make fuzz` builds the program first.
#
#   [FUZZ_SECONDS=30] [FUZZ_SEED=N] fuzz/run.sh PATH_TO_BERTH_FUZZ [TARGET...]
set -euo pipefail

fuzzer=$(realpath "${1:?usage: fuzz/run.sh PATH_TO_BERTH_FUZZ [TARGET...]}")
cd "$(dirname "$0")/.."
readonly SECONDS_EACH=${FUZZ_SECONDS:-30} MAX_INPUT_SECONDS=20 MAX_INPUT_BYTES=4096 MAX_MEMORY_MIB=1024
targets=("${@:2}")
((${#targets[@]})) || mapfile -t targets < <(ls fuzz/seeds)
failed=()
inputs=0

for target in "${targets[@]}"; do
  [[ -d fuzz/seeds/$target ]] || { echo "there is no target $target" >&2 && exit 2; }
  work=target/fuzz/$target
  mkdir -p "$work/corpus"
  # What it learns goes into the first folder, and the next run starts from there.
  if BERTH_FUZZ_TARGET=$target unshare --net "$fuzzer" "$work/corpus" "fuzz/seeds/$target" \
    -max_total_time="$SECONDS_EACH" -timeout=$MAX_INPUT_SECONDS -max_len=$MAX_INPUT_BYTES \
    -rss_limit_mb=$MAX_MEMORY_MIB -seed="${FUZZ_SEED:-0}" -artifact_prefix="$work/" \
    -use_value_profile=1 -print_funcs=0 &>"$work/log"; then
    read -r runs first last < <(awk '$2 == "INITED" { first = $4 }
      $2 == "DONE" { print substr($1, 2), first, $4 }' "$work/log")
    printf '%-18s %9d inputs, %5d edges from %5d\n' "$target" "$runs" "$last" "$first"
    inputs=$((inputs + runs))
  else
    printf '%-18s FAILED, see %s\n' "$target" "$work/log"
    grep --text --after-context 3 'panicked at' "$work/log" | cut -c 1-200 || true
    failed+=("$target")
  fi
done

if ((${#failed[@]})); then
  echo "fuzz: ${#failed[@]} of ${#targets[@]} targets failed: ${failed[*]}"
  exit 1
fi
echo "fuzz: ${#targets[@]} targets, $inputs inputs, no failure"
