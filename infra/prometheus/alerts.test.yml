# promtool test rules alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a healthy installation with careless tenants is quiet
    interval: 1m
    input_series:
      - { series: 'up{job="berth", instance="a"}', values: 1x90 }
      - { series: 'up{job="another", instance="b"}', values: 0x90 }
      - { series: 'berth_requests_total{route="/sandboxes", status="201"}', values: 0+100x90 }
      - { series: 'berth_requests_total{route="/sandboxes", status="503"}', values: 0+1x90 }
      - { series: 'berth_requests_total{route="/health", status="502"}', values: 0+500x90 }
      - { series: 'berth_requests_total{route="port", status="5xx"}', values: 0+500x90 }
      - { series: 'berth_sandbox_start_failures_total{operation="create"}', values: 0x30 1x60 }
      - { series: 'berth_sandbox_start_duration_seconds_count{operation="create", path="pool"}', values: 0+9x90 }
      - { series: 'berth_sandbox_start_duration_seconds_count{operation="create", path="boot"}', values: 0+1x90 }
      - { series: 'berth_sandbox_start_duration_seconds_count{operation="resume", path="restore"}', values: 0+50x90 }
      - { series: 'berth_host_memory_bytes{instance="a"}', values: 100x90 }
      - { series: 'berth_host_memory_bytes{instance="b"}', values: 100x90 }
      - { series: 'berth_host_memory_claimed_bytes{instance="a"}', values: 100x90 }
      - { series: 'berth_host_disk_headroom_bytes{instance="a"}', values: 100000000000x90 }
      - { series: 'berth_host_lease_expiry_timestamp_seconds{instance="a"}', values: 30+60x90 }
      - { series: 'berth_hosts{state="ready"}', values: 2x90 }
      - { series: 'berth_hosts{state="silent"}', values: 0x30 1 0x60 }
      - { series: 'berth_audit_journal_lag_seconds{instance="a"}', values: 0x30 100 0x60 }
      - { series: 'berth_audit_faults_total{instance="a"}', values: 0x90 }
      - { series: 'berth_snapshot_duration_seconds_count{outcome="refused"}', values: 0+9x90 }
      - { series: 'berth_task_runs_total{task="collect garbage", outcome="ok"}', values: 0+11x90 }
      - { series: 'berth_task_runs_total{task="collect garbage", outcome="failed"}', values: 0+1x90 }
      - { series: 'berth_tls_certificate_expiry_timestamp_seconds{instance="a"}', values: 2592000x90 }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[90m])
        eval_time: 90m
        exp_samples: []

  - name: each fault fires its alert
    interval: 1m
    input_series:
      - { series: 'up{job="berth-hosts", instance="a"}', values: 0x90 }
      - { series: 'berth_requests_total{route="/sandboxes", status="201"}', values: 0+90x90 }
      - { series: 'berth_requests_total{route="/sandboxes", status="503"}', values: 0+10x90 }
      - { series: 'berth_requests_total{route="port", status="2xx"}', values: 0+9000x90 }
      - { series: 'berth_sandbox_start_failures_total{operation="create"}', values: 0+1x90 }
      - { series: 'berth_sandbox_start_duration_seconds_count{operation="create", path="restore"}', values: 0+1x90 }
      - { series: 'berth_host_memory_bytes{instance="a"}', values: 100x90 }
      - { series: 'berth_host_memory_claimed_bytes{instance="a"}', values: 95x90 }
      - { series: 'berth_host_disk_headroom_bytes{instance="a"}', values: 1000000x90 }
      - { series: 'berth_host_lease_expiry_timestamp_seconds{instance="a"}', values: 30+60x80 4830x10 }
      - { series: 'berth_hosts{state="lost"}', values: 0x80 1x10 }
      - { series: 'berth_audit_journal_lag_seconds{instance="a"}', values: 0+60x90 }
      - { series: 'berth_audit_faults_total{instance="a"}', values: 0x80 1x10 }
      - { series: 'berth_snapshot_duration_seconds_count{outcome="ok"}', values: 0+4x90 }
      - { series: 'berth_snapshot_duration_seconds_count{outcome="failed"}', values: 0+1x90 }
      - { series: 'berth_task_runs_total{task="collect garbage", outcome="ok"}', values: 5x90 }
      - { series: 'berth_task_runs_total{task="collect garbage", outcome="failed"}', values: 0+12x90 }
      - { series: 'berth_tls_certificate_expiry_timestamp_seconds{instance="a"}', values: 86400x90 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="BerthDown"}', value: 1 }
          - { labels: '{alertname="BerthRequestsFail"}', value: 1 }
          - { labels: '{alertname="BerthStartsFail"}', value: 1 }
          - { labels: '{alertname="BerthPoolsRunDry"}', value: 1 }
          - { labels: '{alertname="BerthNearlyFull"}', value: 1 }
          - { labels: '{alertname="BerthHostDiskLow"}', value: 1 }
          - { labels: '{alertname="BerthHostCutOff"}', value: 1 }
          - { labels: '{alertname="BerthHostMissing"}', value: 1 }
          - { labels: '{alertname="BerthAuditLags"}', value: 1 }
          - { labels: '{alertname="BerthAuditTampered"}', value: 1 }
          - { labels: '{alertname="BerthSnapshotsFail"}', value: 1 }
          - { labels: '{alertname="BerthBackgroundWorkFails"}', value: 1 }
          - { labels: '{alertname="BerthCertificateExpires"}', value: 1 }
    alert_rule_test:
      - alertname: BerthBackgroundWorkFails
        eval_time: 90m
        exp_alerts:
          - exp_labels: { severity: warning, task: collect garbage }
            exp_annotations:
              summary: No replica can collect garbage. Check Postgres and the object store.
