# The agent and its keeper, on each node with the label openstack-l3-agent=enabled.
# The secret neutron-etc has neutron.conf. See docs/reference/containers.md.
apiVersion: v1
kind: ConfigMap
metadata: {name: l3agent}
data:
  l3_agent.ini: |
    [DEFAULT]
    agent_mode = dvr_snat
    metadata_proxy_socket = /var/lib/neutron/openstack-helm/metadata_proxy
    [agent]
    root_helper = sudo
    [l3agent]
    keeper_path = /var/lib/l3agent
    metrics_port = 9102
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: l3agent-keeper}
spec:
  selector: {matchLabels: {app: l3agent-keeper}}
  # The daemons end with this pod, so it has no probe, and is replaced only by hand.
  updateStrategy: {type: OnDelete}
  template:
    metadata: {labels: {app: l3agent-keeper}}
    spec:
      nodeSelector: {openstack-l3-agent: enabled}
      priorityClassName: system-node-critical
      hostNetwork: true
      hostPID: true
      containers:
        - name: keeper
          image: l3agent
          args: [keeper, --config-file, /etc/neutron/neutron.conf, --config-file, /etc/neutron/l3_agent.ini]
          securityContext: {privileged: true, runAsUser: 0}
          volumeMounts:
            - {name: config, mountPath: /etc/neutron, readOnly: true}
            - {name: keeper, mountPath: /var/lib/l3agent}
            - {name: netns, mountPath: /run/netns, mountPropagation: Bidirectional}
            - {name: metadata, mountPath: /var/lib/neutron/openstack-helm}
      volumes:
        - name: config
          projected:
            sources:
              - secret: {name: neutron-etc, items: [{key: neutron.conf, path: neutron.conf}]}
              - configMap: {name: l3agent}
        - {name: keeper, hostPath: {path: /var/lib/l3agent, type: DirectoryOrCreate}}
        - {name: netns, hostPath: {path: /run/netns, type: DirectoryOrCreate}}
        - {name: metadata, hostPath: {path: /var/lib/neutron/openstack-helm, type: DirectoryOrCreate}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: l3agent}
spec:
  selector: {matchLabels: {app: l3agent}}
  template:
    metadata: {labels: {app: l3agent}}
    spec:
      nodeSelector: {openstack-l3-agent: enabled}
      priorityClassName: system-node-critical
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: agent
          image: l3agent
          args: [run, --config-file, /etc/neutron/neutron.conf, --config-file, /etc/neutron/l3_agent.ini]
          securityContext: {privileged: true}
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9102, path: /ready}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 9102, path: /live}
            initialDelaySeconds: 60
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/neutron, readOnly: true}
            - {name: keeper, mountPath: /var/lib/l3agent}
            - {name: netns, mountPath: /run/netns, mountPropagation: Bidirectional}
      volumes:
        - name: config
          projected:
            sources:
              - secret: {name: neutron-etc, items: [{key: neutron.conf, path: neutron.conf}]}
              - configMap: {name: l3agent}
        - {name: keeper, hostPath: {path: /var/lib/l3agent, type: DirectoryOrCreate}}
        - {name: netns, hostPath: {path: /run/netns, type: DirectoryOrCreate}}
