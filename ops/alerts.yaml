# Prometheus alert rules. They expect the scrape job to be named "bridge".
groups:
  - name: bridge
    rules:
      - alert: BridgeInstanceDown
        expr: up{job="bridge"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"
          runbook: docs/runbook.md#bridgeinstancedown

      - alert: BridgeNoInstanceServing
        expr: absent(bridge_subscription_up == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No bridge instance can route messages"
          runbook: docs/runbook.md#bridgenoinstanceserving

      # A drained instance does not exit, and would otherwise look healthy while it serves nobody.
      - alert: BridgeLeftDrained
        expr: bridge_draining * (bridge_connections == bool 0) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} was drained and has not been restarted"
          runbook: docs/runbook.md#bridgeleftdrained

      - alert: BridgeSubscriptionDown
        expr: bridge_subscription_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use Redis"
          runbook: docs/runbook.md#bridgesubscriptiondown

      - alert: BridgePartitionDown
        expr: bridge_partitions_down * bridge_subscription_up > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use a master of the Redis Cluster"
          runbook: docs/runbook.md#bridgepartitiondown

      # This counts minutes with losses, since one failover in a cluster loses several partitions.
      - alert: BridgeSubscriptionFlapping
        expr: sum_over_time((increase(bridge_subscription_losses_total[2m]) > bool 0)[15m:1m]) > 4
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing its subscription"
          runbook: docs/runbook.md#bridgesubscriptionflapping

      # This looks back, since the grace ends a suspension too soon for a `for` clause.
      - alert: BridgeUsersSuspended
        expr: max_over_time((bridge_suspended_users * bridge_subscription_up)[5m:5s]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Users on {{ $labels.instance }} stayed suspended though Redis answered"
          runbook: docs/runbook.md#bridgeuserssuspended

      # One outage can leave a gap in every link, so this counts the minutes that had gaps.
      - alert: BridgeLinkGaps
        expr: sum_over_time((increase(bridge_link_gaps_total[2m]) > bool 0)[15m:1m]) > 4
        labels: {severity: warning}
        annotations:
          summary: "Messages from {{ $labels.instance }} to other instances keep being lost and refused"
          runbook: docs/runbook.md#bridgelinkgaps

      # The link to an instance that has died stays silent for up to 11 minutes.
      - alert: BridgeLinkSilent
        expr: bridge_silent_links > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Another instance does not answer {{ $labels.instance }}"
          runbook: docs/runbook.md#bridgelinksilent

      # Waits for credit are usual during large transfers. A budget under half its size is not.
      - alert: BridgeCreditLow
        expr: bridge_credit_budget_bytes < 1048576 and bridge_subscription_up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Messages to {{ $labels.instance }} wait for credit, because Redis delivers slowly"
          runbook: docs/runbook.md#bridgecreditlow

      - alert: BridgeStoreErrors
        expr: rate(bridge_store_errors_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Calls from {{ $labels.instance }} to {{ $labels.store }} keep failing"
          runbook: docs/runbook.md#bridgestoreerrors

      - alert: BridgeActorCrashed
        expr: increase(bridge_actor_crashes_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} actor crashed on {{ $labels.instance }}"
          runbook: docs/runbook.md#bridgeactorcrashed

      - alert: BridgeTaskCrashed
        expr: increase(bridge_task_crashes_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The background task {{ $labels.task }} crashed on {{ $labels.instance }}"
          runbook: docs/runbook.md#bridgetaskcrashed

      # One phone on a bad link needs no alert, so connections do not count.
      - alert: BridgeMailboxStuck
        expr: bridge_mailbox_oldest_age_seconds{kind!="connection"} > 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Messages wait in a {{ $labels.kind }} mailbox on {{ $labels.instance }}"
          runbook: docs/runbook.md#bridgemailboxstuck

      - alert: BridgeSendQueuesNearLimit
        expr: bridge_send_queue_bytes / bridge_send_queue_limit_bytes > 0.7
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The send queues of {{ $labels.instance }} are near their shared limit"
          runbook: docs/runbook.md#bridgesendqueuesnearlimit

      - alert: BridgeConnectionsNearLimit
        expr: bridge_connections / bridge_connections_limit > 0.85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near its limit of connections"
          runbook: docs/runbook.md#bridgeconnectionsnearlimit

      # Any burst throttles briefly, and the gauge can be 0 at one scrape of an overloaded instance.
      # So this asks for throttling at most scrapes.
      - alert: BridgeOverloaded
        expr: avg_over_time((bridge_throttled_connections{reason="overload"} > bool 0)[5m:15s]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is past its capacity and slows its heaviest senders: add instances"
          runbook: docs/runbook.md#bridgeoverloaded

      - alert: BridgeEventLoopLag
        expr: histogram_quantile(0.99, rate(bridge_event_loop_lag_seconds_bucket[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The event loop of {{ $labels.instance }} runs late"
          runbook: docs/runbook.md#bridgeeventlooplag

      - alert: BridgeRoutingSlow
        expr: histogram_quantile(0.99, rate(bridge_routing_latency_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Routing on the {{ $labels.path }} path is slow on {{ $labels.instance }}"
          runbook: docs/runbook.md#bridgeroutingslow

      # A drain refuses the messages that meet a close, which can pass 1% on a quiet instance.
      - alert: BridgeMessagesFailing
        expr: |
          sum without (result, path) (rate(bridge_messages_total{result=~"service_unavailable|stale_route|unknown"}[5m]))
            / sum without (result, path) (rate(bridge_messages_total[5m]))
            * (1 - bridge_draining) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of messages fail on {{ $labels.instance }}, through no fault of the endpoints"
          runbook: docs/runbook.md#bridgemessagesfailing

      # The metric is 0 on an instance that leaves TLS to a proxy.
      - alert: BridgeCertificateExpiring
        expr: (bridge_tls_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The certificate that {{ $labels.instance }} serves has less than 7 days left"
          runbook: docs/runbook.md#bridgecertificateexpiring

      - alert: BridgeLogsDropped
        expr: increase(bridge_log_records_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops log records"
          runbook: docs/runbook.md#bridgelogsdropped
