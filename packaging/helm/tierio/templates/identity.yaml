# It has no rights in the cluster, and only carries the nodes' cloud role.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tierio
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
{{- if not .Values.keysSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace "tierio-keys").data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  name: tierio-keys
  namespace: {{ .Release.Namespace }}
data:
  pool: {{ $kept.pool | default (randAlphaNum 43 | b64enc) }}
  metrics: {{ $kept.metrics | default (randAlphaNum 43 | b64enc) }}
{{- end }}
