apiVersion: v1
kind: Namespace
metadata:
  name: afnplus
  labels:
    pod-security.kubernetes.io/enforce: baseline
