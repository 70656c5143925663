#!/usr/bin/env bash
# Runs the Nomad jobs on a real agent, with Postgres, Redis and SeaweedFS, and then the main job.
# It all happens in a network namespace of its own, which has only loopback. As root.
#
#   infra/test-nomad.sh PATH_TO_BERTH
set -euo pipefail

berth=$(realpath "${1:?usage: infra/test-nomad.sh PATH_TO_BERTH}")
cd "$(dirname "$0")/.."
# shellcheck source=infra/test-server.sh
source infra/test-server.sh
if [[ ${2-} != --inside ]]; then
  # The namespace has no uplink to build the image over.
  base=$(prepared_base "$berth")
  exec unshare --net --mount infra/test-nomad.sh "$berth" --inside "$base"
fi
base=$3
unset "${!NOMAD_@}" "${!BERTH_@}" http_proxy https_proxy HTTP_PROXY HTTPS_PROXY
export NOMAD_CLI_SHOW_HINTS=0
ip link set lo up

# Sixteen bytes of text, so that grep finds this trace ID in an export.
readonly TRACE=berth-nomad-test
scratch=$(mktemp -d)
servers=()
clean_up() {
  (($? == 0)) || tail -n 30 "$scratch"/*.log "$scratch"/nomad/alloc/*/alloc/logs/* || true
  set +e
  for job in berth-host berth-serve; do
    nomad job stop -detach "$job" &>/dev/null
  done
  eventually 'the tasks to end' no_task_runs
  "$berth" down --data-dir "$scratch/host" >/dev/null
  kill -INT "${servers[@]}"
  wait "${servers[@]}"
  findmnt --raw --noheadings --output TARGET | grep "^$scratch/" | xargs --no-run-if-empty umount
  rm -rf "$scratch"
}
trap clean_up EXIT

no_task_runs() {
  [[ $(nomad operator api /v1/allocations </dev/null) != *'"ClientStatus":"running"'* ]]
}

# in_background NAME COMMAND...
in_background() {
  # A background job would otherwise ignore SIGINT.
  env --chdir "$scratch" --default-signal=INT "${@:2}" &>"$scratch/$1.log" &
  servers+=($!)
}

put_object() {
  curl -sf -X PUT --max-time 30 --aws-sigv4 aws:amz:us-east-1:s3 --user test-key:test-secret \
    --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "http://127.0.0.1:8333/$1" "${@:2}"
}

start_stores() {
  local programs as_postgres=(setpriv --reuid postgres --regid postgres --clear-groups)
  programs=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)
  install -d -o postgres "$scratch/postgres"
  env --chdir / "${as_postgres[@]}" "$programs/initdb" -D "$scratch/postgres" -U berth -A trust \
    --encoding UTF8 --locale C --no-sync >/dev/null
  in_background postgres "${as_postgres[@]}" "$programs/postgres" -D postgres -k ''
  in_background redis redis-server --bind 127.0.0.1 --save ''
  in_background seaweed AWS_ACCESS_KEY_ID=test-key AWS_SECRET_ACCESS_KEY=test-secret \
    weed server -dir=. -ip=127.0.0.1 -s3 -master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=32
  eventually 'a bucket' put_object bucket
  eventually 'the object store' put_object bucket/ready --data ready
}

start_nomad() {
  cat >"$scratch/agent.hcl" <<HCL
name                 = "one"
data_dir             = "$scratch/nomad"
bind_addr            = "127.0.0.1"
disable_update_check = true
advertise {
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}
server {
  enabled          = true
  bootstrap_expect = 1
}
client {
  enabled           = true
  node_pool         = "berth"
  network_interface = "lo"
  cpu_total_compute = 4000
  memory_total_mb   = 8192
  options = {
    "driver.allowlist"     = "raw_exec"
    "fingerprint.denylist" = "env_aws,env_azure,env_digitalocean,env_gce,consul,vault"
  }
}
consul {
  auto_advertise   = false
  client_auto_join = false
  server_auto_join = false
}
plugin "raw_exec" {
  config { enabled = true }
}
HCL
  in_background nomad nomad agent -config agent.hcl
  eventually 'the Nomad node' prints ready nomad node status -t '{{ range . }}{{ .Status }}{{ end }}'
}

# exported SERVICE SPAN: whether one export holds both names, and the trace's ID.
exported() {
  grep -lF "$TRACE" "$scratch"/spans/* | xargs -r grep -lF "$1" | xargs -r grep -lF "$2" | grep .
}

# run_job NAME OPTION...
run_job() {
  nomad job run -detach -var "berth=$scratch/berth" -var node_pool=berth "${@:2}" \
    "infra/nomad/$1.nomad.hcl" >/dev/null
}

run_replica() {
  run_job berth-serve -var replicas=1 -var user=nobody -var "user_id=$(id -u nobody)"
}

# Where a user other than root can run it.
chmod 755 "$scratch"
cp "$berth" "$scratch/berth"
start_stores
start_nomad

mkdir "$scratch/spans"
in_background otlp "$PWD/target/venv/bin/python" "$PWD/tests/python/otlp_sink.py" spans
shared='[telemetry]
otlp_endpoint = "http://127.0.0.1:4318"
[objects]
url = "s3://bucket/berth"
endpoint = "http://127.0.0.1:8333"
access_key_id = "test-key"
secret_access_key = "test-secret"'
mkdir "$scratch/serve"
openssl rand -hex 32 >"$scratch/serve/master.key"
echo "$shared
[database]
postgres_url = 'postgres://berth@127.0.0.1/postgres'
redis_url = 'redis://127.0.0.1'" >"$scratch/serve/config.toml"
nomad var put nomad/jobs/berth-serve master_key=@"$scratch/serve/master.key" \
  config=@"$scratch/serve/config.toml" >/dev/null
run_replica
export BERTH_URL=http://127.0.0.1:7070
export E2B_API_URL=$BERTH_URL E2B_SANDBOX_URL=$BERTH_URL
eventually 'the API' curl -sf "$BERTH_URL/healthz"
variables=$(nomad action -job berth-serve -group api -task serve bootstrap </dev/null)
eval "$variables"

nomad var put nomad/jobs/berth-host join_token_one="$("$berth" hosts token)" config="$shared
[fleet]
servers = ['127.0.0.1:7071']
[host]
base_image = '$base'" >/dev/null
run_job berth-host -var "data_dir=$scratch/host"
eventually 'a host' curl -sf "$BERTH_URL/readyz"
run_main_job
prints 'role="serve"' curl -sf http://127.0.0.1:7073/metrics
prints berth_host_lease_expiry curl -sf http://127.0.0.1:7074/metrics

"$berth" create --name survivor --timeout 1h >/dev/null
curl -sf -o /dev/null --oauth2-bearer "$BERTH_TOKEN" --data '{"command": "true"}' \
  --header "traceparent: 00-$(printf %s "$TRACE" | od -An -tx1 | tr -d ' ')-00f067aa0ba902b7-01" \
  "$BERTH_URL/berth/v1/sandboxes/survivor/exec"
eventually "the replica's span" exported berth-serve '{sandbox}/exec'
eventually "the host's span" exported berth-host 'call guest'

echo "Replacing both jobs' allocations under a running sandbox"
process=$("$berth" exec survivor -- sh -c 'sleep 3600 >/dev/null 2>&1 & echo $!')
for job in berth-host berth-serve; do
  nomad job stop -detach "$job" >/dev/null
done
eventually 'the tasks to end' no_task_runs
run_replica
run_job berth-host -var "data_dir=$scratch/host"
eventually 'the same process' prints sleep "$berth" exec survivor -- cat "/proc/$process/comm"

echo "Backing the fleet up, and restoring it into another database and prefix"
"$berth" backup "$scratch/backup" --data-dir "$scratch/serve"
psql -X -q postgres://berth@127.0.0.1/postgres -c 'CREATE DATABASE restored'
export BERTH_CONFIG=$scratch/serve/config.toml BERTH_DATA_DIR=$scratch/restored \
  BERTH_DATABASE_POSTGRES_URL=postgres://berth@127.0.0.1/restored \
  BERTH_DATABASE_REDIS_URL=redis://127.0.0.1/1 BERTH_OBJECTS_URL=s3://bucket/restored
"$berth" restore "$scratch/backup"
in_background restored "$berth" serve --listen 127.0.0.1:8070 --control-listen 127.0.0.1:8071
BERTH_URL=http://127.0.0.1:8070
eventually 'the restored API' curl -sf "$BERTH_URL/healthz"
"$berth" audit verify
prints survivor "$berth" audit ls --json
echo "nomad: ok"
