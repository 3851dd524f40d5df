# docs/admin/monitoring.md says what to do for each alert.
groups:
  - name: ckptserver
    rules:
      - alert: CkptserverDown
        # Clients give up after five minutes.
        expr: up{job="ckptserver"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: CkptserverNotScraped
        expr: absent(up{job="ckptserver"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Prometheus has no target in a job named ckptserver

      - alert: CkptserverRestarting
        expr: changes(process_start_time_seconds{job="ckptserver"}[1h]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in an hour"

      - alert: CkptserverInTrouble
        # The bucket has alerts of its own.
        expr: ckptserver_trouble{part!="bucket"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is unhealthy: {{ $labels.part }}"

      # A first restore, a fenced run or a retry is no failure.
      - record: instance_direction:ckptserver_transfers_failed:increase15m
        expr: |
          sum by (job, instance, direction) (increase(ckptserver_transfers_total{
            outcome!~"ok|not-found|superseded|finished|incompatible|invalid|cancelled|displaced|shutdown"}[15m]))

      - alert: CkptserverTransfersFailing
        expr: |
          (instance_direction:ckptserver_transfers_failed:increase15m >= 5)
            / sum by (job, instance, direction) (increase(ckptserver_transfers_total[15m]))
            > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of {{ $labels.direction }}s fail
            on {{ $labels.instance }}

      - alert: CkptserverServerErrors
        expr: |
          sum by (job, instance, outcome) (
            increase(ckptserver_transfers_total{outcome=~"disk-error|internal"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Transfers end in {{ $labels.outcome }} on {{ $labels.instance }}"

      - alert: CkptserverBackgroundErrors
        expr: increase(ckptserver_background_errors_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} fails to log, clear up or scrub"

      - alert: CkptserverDamage
        expr: increase(ckptserver_damaged_checkpoints_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has found a damaged checkpoint"

      - alert: CkptserverSpaceLow
        expr: |
          (ckptserver_spool_free_bytes - ckptserver_spool_reserved_bytes)
            / ckptserver_spool_size_bytes < 0.1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of its disk left"

      - alert: CkptserverSpaceRunningOut
        expr: |
          predict_linear(ckptserver_spool_free_bytes[6h], 24 * 3600) < 0
            and ckptserver_spool_free_bytes / ckptserver_spool_size_bytes < 0.4
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "At this rate the disk of {{ $labels.instance }} is full within a day"

      - alert: CkptserverStoresLackSpace
        expr: |
          sum by (job, instance) (
            increase(ckptserver_transfers_total{outcome="no-space"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses stores for a full disk or quota"

      - alert: CkptserverQueueing
        # A storm that drains is normal. A queue that never empties, or long waits, are not.
        expr: |
          ckptserver_transfers_queued > 0
            or histogram_quantile(0.9, rate(ckptserver_queue_wait_seconds_bucket[10m])) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.direction | title }}s keep waiting on {{ $labels.instance }}"

      - alert: CkptserverTurningClientsAway
        expr: rate(ckptserver_connections_refused_total{reason=~"limit|overload"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses connections: {{ $labels.reason }}"

      - alert: CkptserverBucketErrors
        # Longer than the window, so that a single throttled request stays quiet.
        expr: sum by (job, instance) (rate(ckptserver_bucket_errors_total[2m])) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Requests from {{ $labels.instance }} to its bucket keep failing"

      - alert: CkptserverBucketDown
        # An idle server's probe of a frozen engine fails every 6 s. Under throttling, data moves.
        expr: |
          sum by (job, instance) (rate(ckptserver_bucket_errors_total[1m])) > 0.1
            unless sum by (job, instance) (rate(ckptserver_bucket_bytes_total[1m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use its bucket"
