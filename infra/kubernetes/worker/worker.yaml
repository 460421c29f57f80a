apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardmill-worker
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: shardmill-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: shardmill-worker}
    spec:
      serviceAccountName: shardmill-worker
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: shardmill
          imagePullPolicy: IfNotPresent  # without a tag, the default is Always
          command: [prefect, worker, start]
          args:
            - --type=kubernetes
            - --pool=shardmill
            - --base-job-template=/etc/shardmill/job-template.json
            - --install-policy=never
            - --with-healthcheck
          envFrom:
            - configMapRef: {name: shardmill-worker}
            # PREFECT_API_AUTH_STRING, or PREFECT_API_KEY for Prefect Cloud.
            - secretRef: {name: prefect-api}
          env:
            # Left unset, the worker watches the whole cluster.
            - name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            # A job then refers to the secret, and does not spell it out.
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_NAME, value: prefect-api}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_KEY, value: PREFECT_API_AUTH_STRING}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_KEY_SECRET_NAME, value: prefect-api}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_KEY_SECRET_KEY, value: PREFECT_API_KEY}
          startupProbe:
            httpGet: {path: /health, port: 8080}
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /health, port: 8080}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: job-template, mountPath: /etc/shardmill}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: job-template, configMap: {name: shardmill-job-template}}
        - {name: scratch, emptyDir: {}}
