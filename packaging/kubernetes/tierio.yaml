# A node on every machine, all in one pool. Each mounts the origin at /mnt/tierio/models on its host.
# It needs the image, and the Secret tierio-keys: see docs/install.md.
apiVersion: v1
kind: Namespace
metadata:
  name: tierio
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tierio
  namespace: tierio
data:
  ORIGIN: hf://
  # Any other setting can be added as its variable.
  TIERIO_MEMORY: 2G
  TIERIO_DISK: 50G
---
# Headless, so that its name resolves to the address of every pod.
apiVersion: v1
kind: Service
metadata:
  name: tierio-pool
  namespace: tierio
spec:
  clusterIP: None
  # A member keeps its share of the data while it restarts. The others pass it over meanwhile.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: tierio
  ports:
    - name: pool
      port: 7300
    - name: metrics
      port: 9730
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tierio
  namespace: tierio
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tierio
  # Without a surge: two pods on a machine would want the same cache directory.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tierio
    spec:
      # The node has to see a writer to tell its close from its being killed.
      hostPID: true
      # Evicting it would take the mount from every pod on the machine.
      priorityClassName: system-node-critical
      # For uploading what the origin is owed. What is left stays on the host for the next pod.
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      # A Service's variables could be taken for settings.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      containers:
        - name: tierio
          image: tierio:0.1.0
          command: [tierio]
          args: [mount, --foreground, --allow-other, $(ORIGIN), /mnt/tierio/models]
          envFrom:
            - configMapRef:
                name: tierio
            - secretRef:
                name: tierio-credentials
                optional: true
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: TIERIO_CACHE_DIR
              value: /var/lib/tierio
            - name: TIERIO_LISTEN
              value: tcp://0.0.0.0:7300
            - name: TIERIO_POOL
              value: dns://tierio-pool.$(NAMESPACE).svc:7300
            - name: TIERIO_POOL_KEY_FILE
              value: /etc/tierio/keys/pool
            - name: TIERIO_METRICS
              value: 0.0.0.0:9730
            - name: TIERIO_METRICS_KEY_FILE
              value: /etc/tierio/keys/metrics
          ports:
            - name: pool
              containerPort: 7300
            - name: metrics
              containerPort: 9730
          # There is no liveness probe, since restarting the container breaks the files that other pods have open.
          readinessProbe:
            httpGet:
              path: /ready
              port: metrics
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            requests:
              cpu: 500m
              memory: 3Gi
          securityContext:
            # Bidirectional propagation is for privileged containers only.
            privileged: true
          volumeMounts:
            # The mountpoint's parent, so that a dead mount cannot keep the next pod from starting.
            - name: mounts
              mountPath: /mnt/tierio
              mountPropagation: Bidirectional
            - name: cache
              mountPath: /var/lib/tierio
            # What the node notes here about a failing disk has to outlast the pod.
            - name: notes
              mountPath: /dev/shm
            - name: keys
              mountPath: /etc/tierio/keys
              readOnly: true
      volumes:
        - name: mounts
          hostPath:
            path: /mnt/tierio
            type: DirectoryOrCreate
        # Put it on a local SSD.
        - name: cache
          hostPath:
            path: /var/lib/tierio
            type: DirectoryOrCreate
        - name: notes
          hostPath:
            path: /dev/shm/tierio
            type: DirectoryOrCreate
        - name: keys
          secret:
            secretName: tierio-keys
            defaultMode: 0400
