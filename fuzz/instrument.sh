#!/bin/sh
# Cargo's RUSTC_WORKSPACE_WRAPPER: adds libFuzzer's coverage counters to our own crates, and to no
# third party's, so that those are shared with an ordinary build. These flags work on stable Rust.
case " $* " in
  # The guest agent is built for a target of its own, and is not part of the fuzzer.
  *' --target '*) exec "$@" ;;
  *' --crate-name berth_'*)
    exec "$@" -Cpasses=sancov-module \
      -Cllvm-args=-sanitizer-coverage-level=3 \
      -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
      -Cllvm-args=-sanitizer-coverage-pc-table \
      -Cllvm-args=-sanitizer-coverage-trace-compares
    ;;
  *) exec "$@" ;;
esac
