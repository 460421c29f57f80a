apiVersion: v1
kind: Service
metadata:
  name: prefect-server
spec:
  selector: {app.kubernetes.io/name: prefect-server}
  ports: [{name: http, port: 4200}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefect-server
spec:
  # Two servers at once would both migrate the database, and need Redis to share events.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: prefect-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: prefect-server}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: shardmill
          imagePullPolicy: IfNotPresent  # without a tag, the default is Always
          command: [prefect, server, start, --host=0.0.0.0]
          env:
            - name: PREFECT_SERVER_API_AUTH_STRING
              valueFrom:
                secretKeyRef: {name: prefect-api, key: PREFECT_API_AUTH_STRING}
            - name: PREFECT_SERVER_DATABASE_PASSWORD
              valueFrom:
                secretKeyRef: {name: prefect-database, key: password}
            - {name: PREFECT_SERVER_DATABASE_DRIVER, value: postgresql+asyncpg}
            - {name: PREFECT_SERVER_DATABASE_HOST, value: postgres}
            - {name: PREFECT_SERVER_DATABASE_NAME, value: prefect}
            - {name: PREFECT_SERVER_DATABASE_USER, value: prefect}
            - {name: PREFECT_SERVER_UI_API_URL, value: /api}
            # Kept in memory, a lease would be lost in a restart, and its dataset could never run again.
            - name: PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE
              value: prefect.server.concurrency.lease_storage.filesystem
            - {name: PREFECT_HOME, value: /var/lib/prefect}
          ports: [{containerPort: 4200}]
          startupProbe:
            httpGet: {path: /api/health, port: 4200}
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /api/ready, port: 4200}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/prefect}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: home, persistentVolumeClaim: {claimName: prefect-server}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: prefect-server
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
