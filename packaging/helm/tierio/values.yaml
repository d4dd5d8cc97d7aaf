image:
  repository: tierio
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Any node settings, by the names in docs/configuration.md.
settings:
  memory: 2G
  disk: 50G

# The tenants that pods may use, with their budgets on each machine. "*" stands for every namespace.
tenants:
  "*":
    memory: 1G
    disk: 10G

# The servers that pods and Secrets may name, besides the clouds' own and Hugging Face.
allowedServers: []

# Directories of the host that persistent volumes may use as origins.
directories: []

# On the host. Put the cache on a local SSD.
cacheDir: /var/lib/tierio
kubeletDir: /var/lib/kubelet

pool:
  enabled: true

# Use "[::]" on an IPv6-only pod network.
listenAddress: 0.0.0.0

# A Secret with the keys `pool` and `metrics`. Without one, the chart makes them. Name one if you
# render the chart without access to the cluster, as Argo CD does.
keysSecret: ""

metrics:
  # A PodMonitor, for the Prometheus Operator.
  podMonitor: false
  podMonitorLabels: {}
  # A ConfigMap with the dashboard, which Grafana's sidecar finds by these labels.
  dashboard: true
  dashboardLabels:
    grafana_dashboard: "1"

# These give the nodes their own cloud role, for volumes with `credentials: node`.
serviceAccountAnnotations: {}
podLabels: {}

# More variables for the node and the driver, such as HTTPS_PROXY, as in a pod's `env`.
env: []

# The node's memory is `settings.memory`, plus that of each tenant in use, plus about 1 GiB.
resources:
  node:
    requests:
      cpu: 500m
      memory: 4Gi
  driver:
    requests:
      cpu: 10m
      memory: 32Mi

nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
# Evicting a node would take the volumes from every pod on its machine.
priorityClassName: system-node-critical
