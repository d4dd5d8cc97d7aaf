# How a pod reads through the DaemonSet's mount. This one prints a model's configuration.
apiVersion: v1
kind: Pod
metadata:
  name: tierio-reader
  namespace: tierio
spec:
  restartPolicy: OnFailure
  containers:
    - name: reader
      image: debian:bookworm-slim
      command:
        - sh
        - -c
        - cd "$HF_HUB_CACHE/models--openai-community--gpt2" && cat "snapshots/`cat refs/main`/config.json"
      env:
        - name: HF_HUB_CACHE
          value: /mnt/tierio/models
        - name: HF_HUB_OFFLINE
          value: "1"
      volumeMounts:
        # The parent and this propagation let the pod see the new mount after the node restarts.
        - name: tierio
          mountPath: /mnt/tierio
          mountPropagation: HostToContainer
  volumes:
    - name: tierio
      hostPath:
        path: /mnt/tierio
        type: Directory
