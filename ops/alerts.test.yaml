# promtool test rules ops/alerts.test.yaml
# Each alert is quiet at first, and then fires only for the unhealthy series.
rule_files: [alerts.yaml]

tests:
  - name: an instance that stays down, but not one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="bridge",instance="a"}', values: 1 0x30}
      - {series: 'up{job="bridge",instance="b"}', values: 1x18 0 1x10}
      - {series: 'up{job="other",instance="c"}', values: 0x30}
    alert_rule_test:
      - {alertname: BridgeInstanceDown, eval_time: 2m}
      - alertname: BridgeInstanceDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, job: bridge, severity: warning}
            exp_annotations:
              summary: a does not answer scrapes
              runbook: docs/runbook.md#bridgeinstancedown

  - name: the last instance loses Redis
    interval: 1m
    input_series:
      - {series: 'bridge_subscription_up{instance="a"}', values: 0x30}
      - {series: 'bridge_subscription_up{instance="b"}', values: 1x10 0x20}
    alert_rule_test:
      - {alertname: BridgeNoInstanceServing, eval_time: 10m}
      - alertname: BridgeNoInstanceServing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No bridge instance can route messages
              runbook: docs/runbook.md#bridgenoinstanceserving

  - name: a drain raises nothing, until the instance is left empty
    interval: 1m
    input_series:
      - {series: 'bridge_draining{instance="a"}', values: 0 1x30}
      - {series: 'bridge_connections{instance="a"}', values: 800-100x8 0x22}
      - {series: 'bridge_subscription_up{instance="a"}', values: 1x30}
      - {series: 'bridge_messages_total{instance="a",result="delivered",path="remote"}', values: 0+100x30}
      - {series: 'bridge_messages_total{instance="a",result="stale_route",path="remote"}', values: 0+10x30}
    alert_rule_test:
      - {alertname: BridgeMessagesFailing, eval_time: 15m}
      - {alertname: BridgeNoInstanceServing, eval_time: 15m}
      - {alertname: BridgeLeftDrained, eval_time: 15m}
      - alertname: BridgeLeftDrained
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: a was drained and has not been restarted
              runbook: docs/runbook.md#bridgeleftdrained

  - name: an instance without Redis
    interval: 1m
    input_series:
      - {series: 'bridge_subscription_up{instance="a"}', values: 1x5 0x25}
      - {series: 'bridge_subscription_up{instance="b"}', values: 1x19 0 1x10}
    alert_rule_test:
      - {alertname: BridgeSubscriptionDown, eval_time: 6m}
      - alertname: BridgeSubscriptionDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: a cannot use Redis
              runbook: docs/runbook.md#bridgesubscriptiondown

  - name: a master that stays down, but not a failover or a whole outage
    interval: 1m
    input_series:
      - {series: 'bridge_partitions_down{instance="a"}', values: 0x5 4x25}
      - {series: 'bridge_subscription_up{instance="a"}', values: 1x30}
      - {series: 'bridge_partitions_down{instance="b"}', values: 0x19 4 0x10}
      - {series: 'bridge_subscription_up{instance="b"}', values: 1x30}
      - {series: 'bridge_partitions_down{instance="c"}', values: 12x30}
      - {series: 'bridge_subscription_up{instance="c"}', values: 0x30}
    alert_rule_test:
      - alertname: BridgePartitionDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: a cannot use a master of the Redis Cluster
              runbook: docs/runbook.md#bridgepartitiondown

  - name: three losses, but not one failover
    interval: 1m
    input_series:
      - {series: 'bridge_subscription_losses_total{instance="a"}', values: 0x10 1 1 2 2 3x15}
      - {series: 'bridge_subscription_losses_total{instance="b"}', values: 0x10 4x20}
    alert_rule_test:
      - {alertname: BridgeSubscriptionFlapping, eval_time: 14m}
      - alertname: BridgeSubscriptionFlapping
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: a keeps losing its subscription
              runbook: docs/runbook.md#bridgesubscriptionflapping

  - name: users who stay suspended with Redis back, but not during its outage
    interval: 15s
    input_series:
      - {series: 'bridge_suspended_users{instance="a"}', values: 0x70 40 0x20}
      - {series: 'bridge_subscription_up{instance="a"}', values: 1x90}
      - {series: 'bridge_suspended_users{instance="b"}', values: 0x70 40 0x20}
      - {series: 'bridge_subscription_up{instance="b"}', values: 1x70 0 1x20}
    alert_rule_test:
      - {alertname: BridgeUsersSuspended, eval_time: 17m}
      - alertname: BridgeUsersSuspended
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Users on a stayed suspended though Redis answered
              runbook: docs/runbook.md#bridgeuserssuspended

  - name: gaps that keep coming, but not many in one outage
    interval: 1m
    input_series:
      - {series: 'bridge_link_gaps_total{instance="a"}', values: 0x10 1+1x20}
      - {series: 'bridge_link_gaps_total{instance="b"}', values: 0x15 19x15}
    alert_rule_test:
      - {alertname: BridgeLinkGaps, eval_time: 12m}
      - alertname: BridgeLinkGaps
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Messages from a to other instances keep being lost and refused
              runbook: docs/runbook.md#bridgelinkgaps

  - name: a link that stays silent, but not one to an instance that died
    interval: 1m
    input_series:
      - {series: 'bridge_silent_links{instance="a"}', values: 0 1x30}
      - {series: 'bridge_silent_links{instance="b"}', values: 0x9 1x10 0x10}
    alert_rule_test:
      - {alertname: BridgeLinkSilent, eval_time: 15m}
      - alertname: BridgeLinkSilent
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Another instance does not answer a
              runbook: docs/runbook.md#bridgelinksilent

  - name: a budget that stays low, but not a dip or an instance without Redis
    interval: 1m
    input_series:
      - {series: 'bridge_credit_budget_bytes{instance="a"}', values: 2097152x5 524288x25}
      - {series: 'bridge_subscription_up{instance="a"}', values: 1x30}
      - {series: 'bridge_credit_budget_bytes{instance="b"}', values: 2097152x18 524288x2 2097152x10}
      - {series: 'bridge_subscription_up{instance="b"}', values: 1x30}
      - {series: 'bridge_credit_budget_bytes{instance="c"}', values: 524288x30}
      - {series: 'bridge_subscription_up{instance="c"}', values: 0x30}
    alert_rule_test:
      - {alertname: BridgeCreditLow, eval_time: 10m}
      - alertname: BridgeCreditLow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Messages to a wait for credit, because Redis delivers slowly
              runbook: docs/runbook.md#bridgecreditlow

  - name: overload that lasts, even with dips, but not a burst or a wait for credit or memory
    interval: 1m
    input_series:
      - {series: 'bridge_throttled_connections{instance="a",reason="overload"}', values: 0x5 900x6 0 900x3 0 900x12}
      - {series: 'bridge_throttled_connections{instance="b",reason="overload"}', values: 0x13 900x2 0x14}
      - {series: 'bridge_throttled_connections{instance="b",reason="credit"}', values: 50x30}
      - {series: 'bridge_throttled_connections{instance="b",reason="memory"}', values: 50x30}
    alert_rule_test:
      - {alertname: BridgeOverloaded, eval_time: 10m}
      - alertname: BridgeOverloaded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, reason: overload, severity: warning}
            exp_annotations:
              summary: "a is past its capacity and slows its heaviest senders: add instances"
              runbook: docs/runbook.md#bridgeoverloaded

  - name: errors that go on, but not one burst
    interval: 1m
    input_series:
      - {series: 'bridge_store_errors_total{instance="a",store="postgres"}', values: 0+5x30}
      - {series: 'bridge_store_errors_total{instance="a",store="redis"}', values: 0x18 500x12}
    alert_rule_test:
      - {alertname: BridgeStoreErrors, eval_time: 4m}
      - alertname: BridgeStoreErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, store: postgres, severity: warning}
            exp_annotations:
              summary: Calls from a to postgres keep failing
              runbook: docs/runbook.md#bridgestoreerrors

  - name: a new crash, but not an old one
    interval: 1m
    input_series:
      - {series: 'bridge_actor_crashes_total{instance="a",kind="router"}', values: 0x15 1x15}
      - {series: 'bridge_actor_crashes_total{instance="a",kind="directory"}', values: 3x30}
    alert_rule_test:
      - {alertname: BridgeActorCrashed, eval_time: 15m}
      - alertname: BridgeActorCrashed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, kind: router, severity: warning}
            exp_annotations:
              summary: A router actor crashed on a
              runbook: docs/runbook.md#bridgeactorcrashed

  - name: a task's new crash, but not an old one
    interval: 1m
    input_series:
      - {series: 'bridge_task_crashes_total{instance="a",task="lease_renewals"}', values: 0x15 1x15}
      - {series: 'bridge_task_crashes_total{instance="a",task="pings"}', values: 3x30}
    alert_rule_test:
      - {alertname: BridgeTaskCrashed, eval_time: 15m}
      - alertname: BridgeTaskCrashed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, task: lease_renewals, severity: warning}
            exp_annotations:
              summary: The background task lease_renewals crashed on a
              runbook: docs/runbook.md#bridgetaskcrashed

  - name: a stuck directory, but not a slow phone
    interval: 1m
    input_series:
      - {series: 'bridge_mailbox_oldest_age_seconds{instance="a",kind="directory"}', values: 0x5 3x25}
      - {series: 'bridge_mailbox_oldest_age_seconds{instance="a",kind="connection"}', values: 25x30}
    alert_rule_test:
      - {alertname: BridgeMailboxStuck, eval_time: 7m}
      - alertname: BridgeMailboxStuck
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, kind: directory, severity: warning}
            exp_annotations:
              summary: Messages wait in a directory mailbox on a
              runbook: docs/runbook.md#bridgemailboxstuck

  - name: send queues that fill
    interval: 1m
    input_series:
      - {series: 'bridge_send_queue_bytes{instance="a"}', values: 60x10 80x20}
      - {series: 'bridge_send_queue_limit_bytes{instance="a"}', values: 100x30}
    alert_rule_test:
      - {alertname: BridgeSendQueuesNearLimit, eval_time: 10m}
      - alertname: BridgeSendQueuesNearLimit
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The send queues of a are near their shared limit
              runbook: docs/runbook.md#bridgesendqueuesnearlimit

  - name: an instance that fills
    interval: 1m
    input_series:
      - {series: 'bridge_connections{instance="a"}', values: 80x10 90x20}
      - {series: 'bridge_connections_limit{instance="a"}', values: 100x30}
    alert_rule_test:
      - {alertname: BridgeConnectionsNearLimit, eval_time: 10m}
      - alertname: BridgeConnectionsNearLimit
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: a is near its limit of connections
              runbook: docs/runbook.md#bridgeconnectionsnearlimit

  - name: a loop that is often late, but not one that seldom is
    interval: 1m
    input_series:
      - {series: 'bridge_event_loop_lag_seconds_bucket{instance="a",le="0.05"}', values: 0+900x30}
      - {series: 'bridge_event_loop_lag_seconds_bucket{instance="a",le="0.5"}', values: 0+900x30}
      - {series: 'bridge_event_loop_lag_seconds_bucket{instance="a",le="1.0"}', values: 0+1000x30}
      - {series: 'bridge_event_loop_lag_seconds_bucket{instance="a",le="+Inf"}', values: 0+1000x30}
      - {series: 'bridge_event_loop_lag_seconds_bucket{instance="b",le="0.05"}', values: 0+995x30}
      - {series: 'bridge_event_loop_lag_seconds_bucket{instance="b",le="0.5"}', values: 0+995x30}
      - {series: 'bridge_event_loop_lag_seconds_bucket{instance="b",le="1.0"}', values: 0+1000x30}
      - {series: 'bridge_event_loop_lag_seconds_bucket{instance="b",le="+Inf"}', values: 0+1000x30}
    alert_rule_test:
      - {alertname: BridgeEventLoopLag, eval_time: 4m}
      - alertname: BridgeEventLoopLag
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The event loop of a runs late
              runbook: docs/runbook.md#bridgeeventlooplag

  - name: one slow path
    interval: 1m
    input_series:
      - {series: 'bridge_routing_latency_seconds_bucket{instance="a",path="remote",le="0.05"}', values: 0+900x30}
      - {series: 'bridge_routing_latency_seconds_bucket{instance="a",path="remote",le="0.5"}', values: 0+900x30}
      - {series: 'bridge_routing_latency_seconds_bucket{instance="a",path="remote",le="1.0"}', values: 0+1000x30}
      - {series: 'bridge_routing_latency_seconds_bucket{instance="a",path="remote",le="+Inf"}', values: 0+1000x30}
      - {series: 'bridge_routing_latency_seconds_bucket{instance="a",path="local",le="0.05"}', values: 0+995x30}
      - {series: 'bridge_routing_latency_seconds_bucket{instance="a",path="local",le="0.5"}', values: 0+995x30}
      - {series: 'bridge_routing_latency_seconds_bucket{instance="a",path="local",le="1.0"}', values: 0+1000x30}
      - {series: 'bridge_routing_latency_seconds_bucket{instance="a",path="local",le="+Inf"}', values: 0+1000x30}
    alert_rule_test:
      - {alertname: BridgeRoutingSlow, eval_time: 9m}
      - alertname: BridgeRoutingSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, path: remote, severity: warning}
            exp_annotations:
              summary: Routing on the remote path is slow on a
              runbook: docs/runbook.md#bridgeroutingslow

  - name: our failures, but not offline targets
    interval: 1m
    input_series:
      - {series: 'bridge_messages_total{instance="a",path="local",result="delivered"}', values: 0+950x30}
      - {series: 'bridge_messages_total{instance="a",path="local",result="service_unavailable"}', values: 0+50x30}
      - {series: 'bridge_messages_total{instance="b",path="local",result="delivered"}', values: 0+500x30}
      - {series: 'bridge_messages_total{instance="b",path="local",result="service_unavailable"}', values: 0+0x30}
      - {series: 'bridge_messages_total{instance="b",path="local",result="target_offline"}', values: 0+500x30}
      - {series: 'bridge_draining{instance="a"}', values: 0x30}
      - {series: 'bridge_draining{instance="b"}', values: 0x30}
    alert_rule_test:
      - {alertname: BridgeMessagesFailing, eval_time: 4m}
      - alertname: BridgeMessagesFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: Over 1% of messages fail on a, through no fault of the endpoints
              runbook: docs/runbook.md#bridgemessagesfailing

  - name: a certificate near its end, but not a renewed one or an instance without TLS
    interval: 1m
    input_series: # The test's clock starts at 0, so 605400 is 7 days and 10 minutes ahead.
      - {series: 'bridge_tls_certificate_expiry_timestamp_seconds{instance="a"}', values: 605400x30}
      - {series: 'bridge_tls_certificate_expiry_timestamp_seconds{instance="b"}', values: 605400x15 7776000x15}
      - {series: 'bridge_tls_certificate_expiry_timestamp_seconds{instance="c"}', values: 0x30}
    alert_rule_test:
      - {alertname: BridgeCertificateExpiring, eval_time: 15m}
      - alertname: BridgeCertificateExpiring
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The certificate that a serves has less than 7 days left
              runbook: docs/runbook.md#bridgecertificateexpiring

  - name: a stalled log reader
    interval: 1m
    input_series:
      - {series: 'bridge_log_records_dropped_total{instance="a"}', values: 0x15 900x15}
    alert_rule_test:
      - {alertname: BridgeLogsDropped, eval_time: 15m}
      - alertname: BridgeLogsDropped
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: a drops log records
              runbook: docs/runbook.md#bridgelogsdropped
