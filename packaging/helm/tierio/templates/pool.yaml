# Headless, so that its name resolves to the address of every node.
apiVersion: v1
kind: Service
metadata:
  name: tierio-pool
  namespace: {{ .Release.Namespace }}
spec:
  clusterIP: None
  # A member keeps its share of the data while it restarts. The others pass it over meanwhile.
  publishNotReadyAddresses: true
  selector: {{- include "tierio.selector" "node" | nindent 4 }}
  ports:
    - name: pool
      port: 7300
    - name: metrics
      port: 9730
