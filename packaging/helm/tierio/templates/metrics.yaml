{{- if .Values.metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tierio
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.metrics.podMonitorLabels }}
spec:
  selector:
    matchLabels: {{- include "tierio.selector" "node" | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      authorization:
        credentials:
          name: {{ include "tierio.keys" . }}
          key: metrics
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tierio-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.metrics.dashboardLabels }}
data:
  tierio.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
