{{- $kubelet := clean .Values.kubeletDir -}}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: tierio
spec:
  attachRequired: false
  # The driver decides what a pod may have by its namespace, and by whether its volume is inline.
  podInfoOnMount: true
  # This brings a volume back after the node's pod has restarted.
  requiresRepublish: true
  # The kubelet would otherwise change the group of every file in the origin.
  fsGroupPolicy: None
  volumeLifecycleModes: [Ephemeral, Persistent]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tierio-driver
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {{- include "tierio.selector" "driver" | nindent 6 }}
  # Without a surge: two pods on a machine would want the same socket.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  # One member of the pool pauses at a time.
  minReadySeconds: 5
  template:
    metadata:
      labels:
        {{- include "tierio.selector" "driver" | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        # A cloud gives a pod its role's variables only as the pod is created.
        checksum/role: {{ toJson .Values.serviceAccountAnnotations | sha256sum }}
    spec:
      {{- include "tierio.pod" . | nindent 6 }}
      containers:
        - name: driver
          {{- include "tierio.container" . | nindent 10 }}
          args:
            - csi
            - --node-id=$(NODE_NAME)
            - --kubelet-dir={{ $kubelet }}
            - --upgrade-node
            {{- range $name, $budget := .Values.tenants }}{{ with $budget }}
            - "--tenant={{ $name }}={{ include "tierio.setting" .memory }},{{ include "tierio.setting" .disk }}"
            {{- end }}{{ end }}
            {{- range .Values.allowedServers }}
            - {{ printf "--allow-server=%s" . | quote }}
            {{- end }}
          env:
            {{- include "tierio.env" . | nindent 12 }}
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          # A rollout stops at a machine whose node this driver cannot use.
          readinessProbe:
            exec:
              command: [tierio, stats]
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources.driver }}
          volumeMounts:
            {{- include "tierio.volumeMounts" . | nindent 12 }}
            - name: pods
              mountPath: {{ $kubelet }}/pods
              mountPropagation: Bidirectional
            - name: registry
              mountPath: {{ $kubelet }}/plugins_registry
      volumes:
        {{- include "tierio.volumes" . | nindent 8 }}
        - name: pods
          hostPath:
            path: {{ $kubelet }}/pods
            type: Directory
        - name: registry
          hostPath:
            path: {{ $kubelet }}/plugins_registry
            type: Directory
