# Prefect's Kubernetes worker, for a Prefect API that runs elsewhere. ../server adds one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shardmill
resources: [namespace.yaml, rbac.yaml, worker.yaml]
configMapGenerator:
  - name: shardmill-worker
    literals:
      - PREFECT_API_URL=http://prefect-server.shardmill:4200/api
  - name: shardmill-job-template
    files: [job-template.json]
