apiVersion: v2
name: tierio
description: An I/O cache for model serving, with its CSI driver
type: application
version: 0.1.0
appVersion: 0.1.0
# An older kubelet cannot register the driver.
kubeVersion: ">=1.29.0-0"
