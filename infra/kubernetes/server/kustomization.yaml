# The worker, with a Prefect server and its database beside it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shardmill
resources: [../worker, server.yaml, postgres.yaml]
