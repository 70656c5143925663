# shellcheck shell=bash
# The end-to-end tests of secrets, approvals and a killed host agent, with Firecracker under them.

tests=(
  the_host_gets_the_value_and_nothing_else_holds_it
  nothing_leaves_while_the_server_is_dead_and_no_row_is_lost
  a_held_post_arrives_once_after_approval_and_never_otherwise
)
# Each test configures an installation of its own.
unset BERTH_CONFIG BERTH_DATA_DIR BERTH_SCHEDULER_POOL_TARGET
# shellcheck disable=SC2086 # TESTS is a list of filters.
BERTH_BIN=$BERTH run_tests "$E2E" ${TESTS:-${tests[*]}}
