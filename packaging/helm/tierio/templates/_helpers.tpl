{{- define "tierio.selector" -}}
app.kubernetes.io/name: tierio
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "tierio.keys" -}}
{{ .Values.keysSecret | default "tierio-keys" }}
{{- end }}

{{- /* A value as a setting is written. YAML reads a large number as a float. */ -}}
{{- define "tierio.setting" -}}
{{- if kindIs "slice" . }}{{ join "," . }}
{{- else if and (kindIs "float64" .) (eq . (floor .)) }}{{ int64 . }}
{{- else }}{{ . }}
{{- end }}
{{- end }}

{{- /* What the pods of the node and of the driver have in common. */ -}}
{{- define "tierio.pod" -}}
# The node has to see a writer to tell its close from its being killed, and the driver has to see
# which program the node runs.
hostPID: true
serviceAccountName: tierio
automountServiceAccountToken: false
# A Service's variables could be taken for settings.
enableServiceLinks: false
priorityClassName: {{ .Values.priorityClassName | quote }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
{{- end }}

{{- define "tierio.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [tierio]
securityContext:
  # Bidirectional propagation is for privileged containers only.
  privileged: true
{{- end }}

{{- define "tierio.env" -}}
- name: TIERIO_CACHE_DIR
  value: /var/lib/tierio
{{- range .Values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "tierio.volumeMounts" -}}
- name: cache
  mountPath: /var/lib/tierio
- name: state
  mountPath: {{ clean .Values.kubeletDir }}/plugins/tierio
  mountPropagation: Bidirectional
{{- end }}

{{- define "tierio.volumes" -}}
- name: cache
  hostPath:
    path: {{ .Values.cacheDir | quote }}
    type: DirectoryOrCreate
- name: state
  hostPath:
    path: {{ clean .Values.kubeletDir }}/plugins/tierio
    type: DirectoryOrCreate
{{- end }}
