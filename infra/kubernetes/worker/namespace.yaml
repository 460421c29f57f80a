apiVersion: v1
kind: Namespace
metadata:
  name: shardmill
  labels:
    # Whoever can edit a work pool can have the worker start any pod, so the namespace limits what a pod may be.
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
