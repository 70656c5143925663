# shellcheck shell=bash
# The suite that every driver must pass, with the tests that are Firecracker's alone.

# shellcheck disable=SC2086 # TESTS is a list of filters.
run_tests "$CONFORMANCE" --include-ignored ${TESTS-}
