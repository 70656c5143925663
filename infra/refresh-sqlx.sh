#!/usr/bin/env bash
# Checks the store's queries against the migrations in a scratch Postgres, and rewrites .sqlx/.
set -euo pipefail
cd "$(dirname "$0")/.."

bin=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)
scratch=$(mktemp -d)
owner=()
if [[ $EUID == 0 ]]; then
  # Postgres refuses to run as root.
  owner=(runuser -u postgres --)
  chown postgres "$scratch"
fi

postgres() { (cd "$scratch" && "${owner[@]}" "$bin/$1" "${@:2}" >/dev/null); }
clean_up() {
  postgres pg_ctl stop -D data -m immediate || true
  rm -rf "$scratch"
}
trap clean_up EXIT

postgres initdb -D data -U berth -A trust --no-sync
postgres pg_ctl start -D data -w -l log -o "-k $scratch -c listen_addresses= -c fsync=off"
url="postgres://berth@localhost/postgres?host=$scratch"
for migration in migrations/*.sql; do
  "$bin/psql" "$url" -X -q -1 -v ON_ERROR_STOP=1 -f "$migration"
done

# The macros write their findings only when the crate is really compiled.
touch store/src/lib.rs
mkdir "$scratch/queries"
DATABASE_URL=$url SQLX_OFFLINE=false SQLX_OFFLINE_DIR=$scratch/queries \
  "${CARGO:-cargo}" check -p berth-store --all-targets
rm -rf .sqlx
cp -r "$scratch/queries" .sqlx
