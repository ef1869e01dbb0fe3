# These expect the masters of one cluster under the job name `rmgr`, as in scrape.yml.
groups:
  - name: rmgr
    rules:
      - alert: RmgrNoMaster
        expr: absent(up{job="rmgr"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No rmgr master is serving
          description: Running jobs go on, but none can be submitted or started. Read the master's log.

      - alert: RmgrMasterKeepsRestarting
        expr: changes(max(rmgr_epoch)[30m:1m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The rmgr master has loaded its state {{ $value }} times in 30 minutes
          description: It is crashing, failing over, or unable to commit. Read its log and check the store's disk.

      - alert: RmgrHostOutOfReach
        expr: sum(rmgr_hosts{status=~"unavail|unreach"}) > 0 and sum(rmgr_hosts) <= 50
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Hosts out of reach: {{ $value }}"
          description: rmgr hosts lists them. In a larger cluster some host always is, so this is for up to 50.

      - alert: RmgrManyHostsOutOfReach
        expr: sum(rmgr_hosts{status=~"unavail|unreach"}) / sum(rmgr_hosts) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the hosts are out of reach"
          description: rmgr hosts lists them. Raise the share if desktops are switched off at night.

      - alert: RmgrJobsOutOfReach
        expr: sum by (queue) (rmgr_jobs{state="unknown"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} jobs of queue {{ $labels.queue }} are on hosts that are out of reach"
          description: rmgr jobs --state unknown lists them. If a host is gone for good, rmgr host remove ends its jobs.

      - alert: RmgrQueueStalled
        expr: |
          sum by (queue) (rmgr_jobs{state="pending"}) > 0
          and sum by (queue) (rmgr_jobs{state="running"}) == 0
          and max by (queue) (rmgr_queue_paused == 0 and rmgr_queue_open == 1) == 0
        for: 2h
        labels: {severity: info}
        annotations:
          summary: Queue {{ $labels.queue }} has {{ $value }} pending jobs and has run none for two hours
          description: They may be held, or wait for other jobs. rmgr why ID says.

      - alert: RmgrProbesSilent
        expr: rmgr_hosts_with_stale_probes > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A load probe has stopped printing on {{ $value }} hosts
          description: Thresholds on its indices cannot act. rmgr load marks them.

      - alert: RmgrNoticesFailing
        expr: rmgr_notice_destinations_failing > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Notices cannot be sent to {{ $value }} destinations
          description: rmgr notices says why. They are tried for three days.

      - alert: RmgrDatagramsDropped
        expr: sum by (cause) (rate(rmgr_dropped_total{kind="datagram"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The master drops {{ $value | humanize }} {{ $labels.cause }} datagrams a second
          description: Its log names a sender.

      - alert: RmgrCommitsSlow
        expr: histogram_quantile(0.99, rate(rmgr_commit_duration_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One commit in a hundred takes over {{ $value | humanizeDuration }}
          description: Every submission, lock and suspension waits for one. Check the store's disk or server.

      - alert: RmgrMasterOverloaded
        expr: histogram_quantile(0.9, rate(rmgr_event_loop_lag_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The master runs {{ $value | humanizeDuration }} late
          description: Give it a core of its own, or lengthen exchange_interval.

      - alert: RmgrInternalErrors
        expr: |
          rmgr_http_requests_total{status="500"}
          unless rmgr_http_requests_total{status="500"} <= rmgr_http_requests_total{status="500"} offset 15m
        labels: {severity: warning}
        annotations:
          summary: The master met a fault in {{ $labels.method }} {{ $labels.route }}
          description: Its log has the traceback.

      - alert: RmgrRunningOutOfFiles
        expr: process_open_fds{job="rmgr"} / process_max_fds{job="rmgr"} > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The master has {{ $value | humanizePercentage }} of its files open
          description: Each host holds one connection. Raise its limit on open files.
