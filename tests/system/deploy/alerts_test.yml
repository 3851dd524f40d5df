# For `promtool test rules`. In each case, only the server "bad" may raise the alert.
rule_files: [../../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a restart is not an outage
    interval: 1m
    input_series:
      - series: up{job="ckptserver",instance="bad"}
        values: 1 0x9
      - series: up{job="ckptserver",instance="restarted"}
        values: 1 1 1 0 1x9
    alert_rule_test:
      - {eval_time: 2m, alertname: CkptserverDown}
      - eval_time: 3m
        alertname: CkptserverDown
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: bad, severity: critical}
            exp_annotations: {summary: "bad does not answer"}

  - name: a short freeze for a snapshot is no trouble
    interval: 1m
    input_series:
      - series: ckptserver_trouble{job="ckptserver",instance="bad",part="disk"}
        values: 0 1x9
      - series: ckptserver_trouble{job="ckptserver",instance="bad",part="stderr"}
        values: 0x10
      - series: ckptserver_trouble{job="ckptserver",instance="snapshot",part="disk"}
        values: 0 0 1 0x7
      - series: ckptserver_trouble{job="ckptserver",instance="fleet",part="bucket"}
        values: 1x10
    alert_rule_test:
      - {eval_time: 1m, alertname: CkptserverInTrouble}
      - eval_time: 2m
        alertname: CkptserverInTrouble
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: bad, part: disk, severity: critical}
            exp_annotations: {summary: "bad is unhealthy: disk"}

  - name: the job has another name
    interval: 1m
    input_series:
      - series: up{job="checkpoints"}
        values: 1x20
    alert_rule_test:
      - eval_time: 15m
        alertname: CkptserverNotScraped
        exp_alerts:
          - exp_labels: {job: ckptserver, severity: warning}
            exp_annotations: {summary: "Prometheus has no target in a job named ckptserver"}

  - name: the job has the right name
    interval: 1m
    input_series:
      - series: up{job="ckptserver",instance="good"}
        values: 1x20
    alert_rule_test:
      - {eval_time: 15m, alertname: CkptserverNotScraped}

  - name: an upgrade is not a crash loop
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="ckptserver",instance="bad"}
        values: 1 2 3 4x70
      - series: process_start_time_seconds{job="ckptserver",instance="upgraded"}
        values: 1 2x70
    alert_rule_test:
      - eval_time: 5m
        alertname: CkptserverRestarting
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: bad, severity: warning}
            exp_annotations: {summary: "bad has restarted 3 times in an hour"}
      - {eval_time: 65m, alertname: CkptserverRestarting}

  - name: failures must be many, and a real share
    interval: 1m
    input_series:
      - series: ckptserver_transfers_total{job="ckptserver",instance="bad",direction="restore",outcome="ok"}
        values: 0+3x40
      - series: ckptserver_transfers_total{job="ckptserver",instance="bad",direction="restore",outcome="peer-reset"}
        values: 0+1x40
      - series: ckptserver_transfers_total{job="ckptserver",instance="bad",direction="store",outcome="ok"}
        values: 0+900x40
      - series: ckptserver_transfers_total{job="ckptserver",instance="busy",direction="store",outcome="ok"}
        values: 0+100x40
      - series: ckptserver_transfers_total{job="ckptserver",instance="busy",direction="store",outcome="peer-closed"}
        values: 0+2x40
      - series: ckptserver_transfers_total{job="ckptserver",instance="quiet",direction="store",outcome="peer-closed"}
        values: 0x15 2x25
      - series: ckptserver_transfers_total{job="ckptserver",instance="new-jobs",direction="restore",outcome="not-found"}
        values: 0+50x40
      - series: ckptserver_transfers_total{job="ckptserver",instance="evictions",direction="store",outcome="superseded"}
        values: 0+50x40
    alert_rule_test:
      - {eval_time: 10m, alertname: CkptserverTransfersFailing}
      - eval_time: 30m
        alertname: CkptserverTransfersFailing
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: bad, severity: warning, direction: restore}
            exp_annotations: {summary: "25% of restores fail on bad"}

  - name: one disk error is enough
    interval: 1m
    input_series:
      - series: ckptserver_transfers_total{job="ckptserver",instance="bad",direction="store",outcome="disk-error"}
        values: 0 0 1x30
      - series: ckptserver_transfers_total{job="ckptserver",instance="good",direction="store",outcome="peer-reset"}
        values: 0+5x30
    alert_rule_test:
      - eval_time: 3m
        alertname: CkptserverServerErrors
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: bad, severity: critical, outcome: disk-error}
            exp_annotations: {summary: "Transfers end in disk-error on bad"}
      - {eval_time: 20m, alertname: CkptserverServerErrors}

  - name: a background error
    interval: 1m
    input_series:
      - series: ckptserver_background_errors_total{job="ckptserver",instance="bad"}
        values: 0 0 1x30
      - series: ckptserver_background_errors_total{job="ckptserver",instance="good"}
        values: 4x30
    alert_rule_test:
      - eval_time: 3m
        alertname: CkptserverBackgroundErrors
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: bad, severity: warning}
            exp_annotations: {summary: "bad fails to log, clear up or scrub"}
      - {eval_time: 20m, alertname: CkptserverBackgroundErrors}

  - name: a counter that starts again is not damage
    interval: 1m
    input_series:
      - series: ckptserver_damaged_checkpoints_total{job="ckptserver",instance="bad"}
        values: 0 0 1x70
      - series: ckptserver_damaged_checkpoints_total{job="ckptserver",instance="restarted"}
        values: 3 3 0x70
    alert_rule_test:
      - eval_time: 30m
        alertname: CkptserverDamage
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: bad, severity: critical}
            exp_annotations: {summary: "bad has found a damaged checkpoint"}
      - {eval_time: 65m, alertname: CkptserverDamage}

  - name: reserved space is not free, and a dip passes
    interval: 1m
    input_series:
      - series: ckptserver_spool_free_bytes{job="ckptserver",instance="bad"}
        values: 200x20
      - series: ckptserver_spool_reserved_bytes{job="ckptserver",instance="bad"}
        values: 150x20
      - series: ckptserver_spool_size_bytes{job="ckptserver",instance="bad"}
        values: 1000x20
      - series: ckptserver_spool_free_bytes{job="ckptserver",instance="dip"}
        values: 200x20
      - series: ckptserver_spool_reserved_bytes{job="ckptserver",instance="dip"}
        values: 0x10 150x5 0x5
      - series: ckptserver_spool_size_bytes{job="ckptserver",instance="dip"}
        values: 1000x20
    alert_rule_test:
      - {eval_time: 5m, alertname: CkptserverSpaceLow}
      - eval_time: 15m
        alertname: CkptserverSpaceLow
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: bad, severity: critical}
            exp_annotations: {summary: "bad has 5% of its disk left"}

  - name: only a disk that is well filled and filling runs out
    interval: 1m
    input_series:
      - series: ckptserver_spool_free_bytes{job="ckptserver",instance="bad"}
        values: 390-1x200
      - series: ckptserver_spool_size_bytes{job="ckptserver",instance="bad"}
        values: 1000x200
      - series: ckptserver_spool_free_bytes{job="ckptserver",instance="steady"}
        values: 200x200
      - series: ckptserver_spool_size_bytes{job="ckptserver",instance="steady"}
        values: 1000x200
      - series: ckptserver_spool_free_bytes{job="ckptserver",instance="new"}
        values: 1000-2x200
      - series: ckptserver_spool_size_bytes{job="ckptserver",instance="new"}
        values: 1000x200
    alert_rule_test:
      - {eval_time: 30m, alertname: CkptserverSpaceRunningOut}
      - eval_time: 3h
        alertname: CkptserverSpaceRunningOut
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: bad, severity: warning}
            exp_annotations: {summary: "At this rate the disk of bad is full within a day"}

  - name: one refused store is enough
    interval: 1m
    input_series:
      - series: ckptserver_transfers_total{job="ckptserver",instance="bad",direction="store",outcome="no-space"}
        values: 0 0 1x30
      - series: ckptserver_transfers_total{job="ckptserver",instance="good",direction="store",outcome="ok"}
        values: 0+5x30
    alert_rule_test:
      - eval_time: 3m
        alertname: CkptserverStoresLackSpace
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: bad, severity: warning}
            exp_annotations: {summary: "bad refuses stores for a full disk or quota"}
      - {eval_time: 20m, alertname: CkptserverStoresLackSpace}

  - name: a storm that drains is not a standing queue
    interval: 1m
    input_series:
      - series: ckptserver_transfers_queued{job="ckptserver",instance="bad",direction="store"}
        values: 3x30
      - series: ckptserver_transfers_queued{job="ckptserver",instance="storm",direction="store"}
        values: 0x10 900-100x9 0x10
    alert_rule_test:
      - {eval_time: 10m, alertname: CkptserverQueueing}
      - eval_time: 18m
        alertname: CkptserverQueueing
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: bad, severity: warning, direction: store}
            exp_annotations: {summary: "Stores keep waiting on bad"}

  - name: long waits count even if the queue empties in between
    interval: 1m
    input_series:
      - series: ckptserver_queue_wait_seconds_bucket{job="ckptserver",instance="bad",direction="restore",le="60"}
        values: 0+5x30
      - series: ckptserver_queue_wait_seconds_bucket{job="ckptserver",instance="bad",direction="restore",le="180"}
        values: 0+10x30
      - series: ckptserver_queue_wait_seconds_bucket{job="ckptserver",instance="bad",direction="restore",le="+Inf"}
        values: 0+10x30
      - series: ckptserver_queue_wait_seconds_bucket{job="ckptserver",instance="good",direction="restore",le="60"}
        values: 0+19x30
      - series: ckptserver_queue_wait_seconds_bucket{job="ckptserver",instance="good",direction="restore",le="180"}
        values: 0+20x30
      - series: ckptserver_queue_wait_seconds_bucket{job="ckptserver",instance="good",direction="restore",le="+Inf"}
        values: 0+20x30
    alert_rule_test:
      - eval_time: 20m
        alertname: CkptserverQueueing
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: bad, severity: warning, direction: restore}
            exp_annotations: {summary: "Restores keep waiting on bad"}

  - name: strangers and bursts are not an overload
    interval: 1m
    input_series:
      - series: ckptserver_connections_refused_total{job="ckptserver",instance="bad",reason="limit"}
        values: 0+9x20
      - series: ckptserver_connections_refused_total{job="ckptserver",instance="burst",reason="limit"}
        values: 0x10 500x10
      - series: ckptserver_connections_refused_total{job="ckptserver",instance="scanned",reason="handshake"}
        values: 0+9x20
    alert_rule_test:
      - eval_time: 13m
        alertname: CkptserverTurningClientsAway
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: bad, severity: warning, reason: limit}
            exp_annotations: {summary: "bad refuses connections: limit"}

  - name: one failed request is not an outage
    interval: 15s
    input_series:
      - series: ckptserver_bucket_errors_total{job="ckptserver",instance="bad"}
        values: 0+2x20 40x40
      - series: ckptserver_bucket_errors_total{job="ckptserver",instance="throttled"}
        values: 0x12 1x40
    alert_rule_test:
      - {eval_time: 2m, alertname: CkptserverBucketErrors}
      - eval_time: 4m
        alertname: CkptserverBucketErrors
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: bad, severity: warning}
            exp_annotations: {summary: "Requests from bad to its bucket keep failing"}
      - {eval_time: 15m, alertname: CkptserverBucketErrors}

  - name: a frozen engine pages, and throttling does not
    interval: 15s
    input_series:
      - series: ckptserver_bucket_errors_total{job="ckptserver",instance="frozen"}
        values: 0+2.5x24 60x20
      - series: ckptserver_bucket_bytes_total{job="ckptserver",instance="frozen",direction="store"}
        values: 7x44
      - series: ckptserver_bucket_errors_total{job="ckptserver",instance="rare"}
        values: 0x5 1x5 2x5 3x5 4x20
      - series: ckptserver_bucket_errors_total{job="ckptserver",instance="busy"}
        values: 0+30x44
      - series: ckptserver_bucket_bytes_total{job="ckptserver",instance="busy",direction="store"}
        values: 0+1000000x44
    alert_rule_test:
      - {eval_time: 1m, alertname: CkptserverBucketDown}
      - eval_time: 5m
        alertname: CkptserverBucketDown
        exp_alerts:
          - exp_labels: {job: ckptserver, instance: frozen, severity: critical}
            exp_annotations: {summary: "frozen cannot use its bucket"}
      - {eval_time: 9m, alertname: CkptserverBucketDown}
