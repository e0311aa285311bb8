groups:
  - name: l3agent
    rules:
      - alert: L3agentDown
        expr: up{job="l3agent"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its routers keep running, but get no updates."
      - alert: L3agentStuck
        expr: l3agent_live == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A worker on {{ $labels.instance }} is stuck. Restart the agent."
      - alert: L3agentNotReady
        expr: l3agent_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Not every router on {{ $labels.instance }} is programmed. See `l3agent status`."
      - alert: L3agentCutOff
        expr: time() - l3agent_heartbeat_timestamp_seconds > 120
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The server has had no heartbeat from {{ $labels.instance }}. See `l3agent doctor`."
      - alert: L3agentRouterHasTwoActives
        expr: sum by (router_id) (l3agent_ha_active) > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Router {{ $labels.router_id }} is active on {{ $value }} hosts. Check the HA network."
      - alert: L3agentRouterHasNoActive
        expr: sum by (router_id) (l3agent_ha_active) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No host that is scraped has the active member of router {{ $labels.router_id }}."
      - alert: L3agentHaFlapping
        expr: increase(l3agent_ha_transitions_total{state="active"}[15m]) > on (instance) (3 * count by (instance) (l3agent_ha_active))
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "HA routers keep changing state on {{ $labels.instance }}."
      - alert: L3agentStandbyUnfit
        expr: l3agent_ha_standby_fit == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The standby of router {{ $labels.router_id }} on {{ $labels.instance }} could not carry its traffic. See `l3agent status --unhealthy`."
      - alert: L3agentLeftDrained
        expr: l3agent_ha_drained + l3agent_drained > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is still drained. See `l3agent drain --undo`."
      - alert: L3agentBacklog
        expr: min_over_time(l3agent_queue_depth[10m]) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.queue }} queue on {{ $labels.instance }} does not empty."
      - alert: L3agentRepeatedDrift
        expr: increase(l3agent_drift_repairs_total[30m]) > 10
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Something keeps changing the routers on {{ $labels.instance }}. The log says what."
      - alert: L3agentConntrackNearlyFull
        expr: l3agent_conntrack_fullest_entries / l3agent_conntrack_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A router on {{ $labels.instance }} nears nf_conntrack_max."
      - alert: L3agentNeighbourTableNearlyFull
        expr: l3agent_neighbour_entries / l3agent_neighbour_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} nears gc_thresh3 for {{ $labels.family }}."
      - alert: L3agentNeighbourTableOverflowed
        expr: increase(l3agent_neighbour_overflows_total[10m]) > 0
        for: 0m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.family }} neighbour table of {{ $labels.instance }} is full. Raise gc_thresh3."
      - alert: L3agentRouterInTrouble
        expr: l3agent_trouble == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.netns }} on {{ $labels.instance }} fails the {{ $labels.check }} check. Run `l3agent check`."
      - alert: L3agentTunnelPeerSilent
        expr: count by (peer) (l3agent_tunnel_peer_trouble{check="silent"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The tunnel endpoint {{ $labels.peer }} does not answer the pings of {{ $value }} hosts. Check its host and the underlay."
      - alert: L3agentTunnelMtuTooSmall
        expr: count by (peer) (l3agent_tunnel_peer_trouble{check="mtu"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Full-size packets from {{ $value }} hosts do not reach the tunnel endpoint {{ $labels.peer }}. Check the underlay's MTU."
      - alert: L3agentTunnelFlowsLost
        expr: l3agent_tunnel_flows_ok == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The tunnel bridge of {{ $labels.instance }} drops tenants' traffic. Restart its L2 agent."
      - alert: L3agentRoutesMissing
        expr: l3agent_announced_routes{state="missing"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not announce all that it serves. `l3agent status --unhealthy` says why."
      - alert: L3agentConnectionsRefused
        expr: rate(l3agent_refused_connections_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A VM of router {{ $labels.router_id }} stays at its connection limit. Run `l3agent top`."
      - alert: L3agentNatLogLosesLines
        expr: increase(l3agent_nat_log_lines_total{fate="lost"}[10m]) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "The NAT log of {{ $labels.instance }} is incomplete. Its `event=lost` lines name the router."
      - alert: L3agentFirewallGroupInError
        expr: l3agent_services{kind="firewall group", status="ERROR"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot enforce a firewall group as it is. `l3agent status --unhealthy` says why."
      - alert: L3agentLeftOut
        expr: l3agent_left_out > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Router {{ $labels.router_id }} on {{ $labels.instance }} does without a {{ $labels.kind }}. `l3agent status --unhealthy` says why."
      - alert: L3agentVpnConnectionDown
        expr: max without (cause) (l3agent_vpn_connection_down) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "VPN connection {{ $labels.connection_id }} of router {{ $labels.router_id }} is down. `l3agent show` says why."
