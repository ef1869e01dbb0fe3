rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: a standby that is down is no alarm, until the leader goes too
    interval: 1m
    input_series:
      - {series: 'up{job="rmgr", instance="a"}', values: 1x10 0x10}
      - {series: 'up{job="rmgr", instance="b"}', values: 0x21}
    promql_expr_test:
      - {expr: 'count(ALERTS)', eval_time: 9m, exp_samples: []}
      - {expr: 'count(ALERTS{alertname="RmgrNoMaster", alertstate="firing"})', eval_time: 15m, exp_samples: [{value: 1}]}

  - name: the first fault is noticed, and then forgotten
    interval: 1m
    input_series:
      - {series: 'rmgr_http_requests_total{status="500"}', values: _x5 1x40}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertname="RmgrInternalErrors"})', eval_time: 7m, exp_samples: [{value: 1}]}
      - {expr: 'count(ALERTS{alertname="RmgrInternalErrors"})', eval_time: 30m, exp_samples: []}

  - name: a queue that waits for its window is not stalled
    interval: 1m
    input_series:
      - {series: 'rmgr_jobs{queue="day", state="pending"}', values: 3x130}
      - {series: 'rmgr_jobs{queue="day", state="running"}', values: 0x130}
      - {series: 'rmgr_queue_paused{queue="day"}', values: 0x130}
      - {series: 'rmgr_queue_open{queue="day"}', values: 1x130}
      - {series: 'rmgr_jobs{queue="night", state="pending"}', values: 3x130}
      - {series: 'rmgr_jobs{queue="night", state="running"}', values: 0x130}
      - {series: 'rmgr_queue_paused{queue="night"}', values: 0x130}
      - {series: 'rmgr_queue_open{queue="night"}', values: 0x130}
    promql_expr_test:
      - expr: 'count by (queue) (ALERTS{alertname="RmgrQueueStalled", alertstate="firing"})'
        eval_time: 125m
        exp_samples: [{labels: '{queue="day"}', value: 1}]

  - name: one host of six is missed, but not for a reboot
    interval: 1m
    input_series:
      - {series: 'rmgr_hosts{status="ok"}', values: 5x4 6x9 5x20}
      - {series: 'rmgr_hosts{status="unavail"}', values: 1x4 0x9 1x20}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing", alertname=~".*OutOfReach"})', eval_time: 14m, exp_samples: []}
      - {expr: 'count(ALERTS{alertname="RmgrHostOutOfReach", alertstate="firing"})', eval_time: 30m, exp_samples: [{value: 1}]}

  - name: one host of a thousand is no alarm, and notices that fail are
    interval: 1m
    input_series:
      - {series: 'rmgr_hosts{status="ok"}', values: 999x30}
      - {series: 'rmgr_hosts{status="unavail"}', values: 1x30}
      - {series: 'rmgr_notice_destinations_failing', values: 1x30}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertname=~".*OutOfReach"})', eval_time: 20m, exp_samples: []}
      - {expr: 'count(ALERTS{alertname="RmgrNoticesFailing", alertstate="firing"})', eval_time: 20m, exp_samples: [{value: 1}]}
