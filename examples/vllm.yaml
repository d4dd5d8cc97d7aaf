# vLLM with its weights and its KV from tierio, in a pod without privileges. See docs/kubernetes.md.
# The image is vLLM's, with tierio's wheel installed. The Secret has the bucket's variables.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: vllm-with-tierio
          command: [vllm, serve, /models/llama, --load-format, tierio]
          args:
            - --kv-transfer-config
            - |
              {
                "kv_connector": "OffloadingConnector",
                "kv_role": "kv_both",
                "kv_load_failure_policy": "recompute",
                "kv_connector_extra_config": {
                  "spec_name": "TieringOffloadingSpec",
                  "cpu_bytes_to_use": 2147483648,
                  "secondary_tiers": [{"type": "TierioTier", "module_path": "tierio.vllm"}]
                }
              }
          env:
            - {name: TIERIO_SOCKET, value: /tierio/tierio.sock}
            # The image has no such user, and PyTorch wants a name and a home.
            - {name: USER, value: vllm}
            - {name: HOME, value: /tmp}
          ports:
            - containerPort: 8000
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tierio, mountPath: /tierio}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          csi:
            driver: tierio
            volumeAttributes: {origin: "s3://my-bucket/models"}
            nodePublishSecretRef: {name: my-bucket}
        # A volume without an origin is the socket of this namespace's tenant.
        - name: tierio
          csi: {driver: tierio}
        - name: shm
          emptyDir: {medium: Memory}
