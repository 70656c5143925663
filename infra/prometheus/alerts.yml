# Scrape every `telemetry.metrics_listen` under a job whose name begins with "berth".
groups:
  - name: berth
    rules:
      - alert: BerthDown
        expr: up{job=~"berth.*"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. Check its service and its log."

      - alert: BerthRequestsFail
        # A 501 is a client's wish for a missing feature, and a 502 is a sandbox that has ended.
        expr: |
          sum(rate(berth_requests_total{status=~"500|503", route!="/readyz"}[5m]))
            / sum(rate(berth_requests_total{route!~"port|/healthz|/readyz"}[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 5% of API requests fail. Check Postgres, the object store and the hosts."

      - alert: BerthStartsFail
        expr: sum(increase(berth_sandbox_start_failures_total[10m])) > 3
        labels: { severity: critical }
        annotations:
          summary: "Hosts fail to start sandboxes. Check their logs and `berth doctor`."

      - alert: BerthPoolsRunDry
        expr: |
          sum(rate(berth_sandbox_start_duration_seconds_count{operation="create", path!="pool"}[30m]))
            / sum(rate(berth_sandbox_start_duration_seconds_count{operation="create"}[30m])) > 0.5
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "Most creates find no warm sandbox. Raise the targets with `berth pool set`."

      - alert: BerthNearlyFull
        expr: |
          sum(berth_host_memory_claimed_bytes) / sum(berth_host_memory_bytes) > 0.9
            or sum(berth_host_sandboxes) / sum(berth_host_max_sandboxes) > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The hosts are over 90% full. Add a host."

      - alert: BerthHostDiskLow
        expr: berth_host_disk_headroom_bytes < 5 * 2^30
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is within 5 GiB of refusing sandboxes. Free some disk."

      - alert: BerthHostCutOff
        expr: timestamp(berth_host_lease_expiry_timestamp_seconds) > berth_host_lease_expiry_timestamp_seconds
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach the control plane, and has frozen its sandboxes."

      - alert: BerthHostMissing
        expr: max by (state) (berth_hosts{state=~"silent|lost"}) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} hosts are {{ $labels.state }}. See `berth hosts ls`."

      - alert: BerthAuditLags
        expr: berth_audit_journal_lag_seconds > 60 or berth_audit_chain_lag_seconds > 60
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Audit events wait at {{ $labels.instance }}. Once a journal is full, actions are refused."

      - alert: BerthAuditTampered
        expr: berth_audit_faults_total > 0
        labels: { severity: critical }
        annotations:
          summary: "An audit trail does not match its checkpoints. Run `berth audit verify`."

      - alert: BerthSnapshotsFail
        expr: |
          sum(rate(berth_snapshot_duration_seconds_count{outcome="failed"}[15m]))
            / sum(rate(berth_snapshot_duration_seconds_count[15m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over 10% of pauses and snapshots fail. Check the object store."

      - alert: BerthBackgroundWorkFails
        expr: |
          sum by (task) (rate(berth_task_runs_total{outcome!="ok"}[5m])) > 0
            unless sum by (task) (rate(berth_task_runs_total{outcome="ok"}[5m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "No replica can {{ $labels.task }}. Check Postgres and the object store."

      - alert: BerthCertificateExpires
        expr: berth_tls_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within a week. Renew it."
