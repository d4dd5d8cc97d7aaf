apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tierio-node
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {{- include "tierio.selector" "node" | nindent 6 }}
  # These pods hold every volume of their machine. The driver upgrades their program in place.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        {{- include "tierio.selector" "node" | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "tierio.pod" . | nindent 6 }}
      # For uploading what origins are owed. What is left stays on the host for the next pod.
      terminationGracePeriodSeconds: 600
      containers:
        - name: node
          {{- include "tierio.container" . | nindent 10 }}
          args: [serve]
          env:
            {{- include "tierio.env" . | nindent 12 }}
            - name: TIERIO_METRICS
              value: "{{ .Values.listenAddress }}:9730"
            - name: TIERIO_METRICS_KEY_FILE
              value: /etc/tierio/keys/metrics
            {{- if .Values.pool.enabled }}
            - name: TIERIO_POOL_KEY_FILE
              value: /etc/tierio/keys/pool
            {{- end }}
            {{- $settings := deepCopy .Values.settings }}
            {{- if .Values.pool.enabled }}
            {{- $listen := printf "tcp://%s:7300" .Values.listenAddress }}
            {{- $members := printf "dns://tierio-pool.%s.svc:7300" .Release.Namespace }}
            {{- $settings = merge $settings (dict "listen" $listen "pool" $members) }}
            {{- end }}
            {{- range $name, $value := $settings }}
            - name: TIERIO_{{ $name | upper | replace "-" "_" }}
              value: {{ include "tierio.setting" $value | quote }}
            {{- end }}
          ports:
            - name: pool
              containerPort: 7300
            - name: metrics
              containerPort: 9730
          # There is no liveness probe, since restarting the container breaks the files that pods have open.
          readinessProbe:
            httpGet:
              path: /ready
              port: metrics
            periodSeconds: 5
            timeoutSeconds: 3
          resources: {{ toJson .Values.resources.node }}
          volumeMounts:
            {{- include "tierio.volumeMounts" . | nindent 12 }}
            # What the node notes here about a failing disk has to outlast the pod.
            - name: notes
              mountPath: /dev/shm
            - name: keys
              mountPath: /etc/tierio/keys
              readOnly: true
            {{- range $number, $path := .Values.directories }}
            - name: directory-{{ $number }}
              mountPath: {{ $path | quote }}
              mountPropagation: HostToContainer
            {{- end }}
      volumes:
        {{- include "tierio.volumes" . | nindent 8 }}
        - name: notes
          hostPath:
            path: /dev/shm/tierio
            type: DirectoryOrCreate
        - name: keys
          secret:
            secretName: {{ include "tierio.keys" . }}
            defaultMode: 0400
        {{- range $number, $path := .Values.directories }}
        - name: directory-{{ $number }}
          hostPath:
            path: {{ $path | quote }}
            type: Directory
        {{- end }}
