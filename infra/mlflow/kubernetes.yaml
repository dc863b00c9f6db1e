# MLflow and its PostgreSQL. Artifacts go to an S3 bucket that already exists.
# Needs the Secrets `tabtransformer` and `tabtransformer-mlflow`: see docs/guides/deploy.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tabtransformer-mlflow
spec:
  selector:
    matchLabels: {app: tabtransformer-mlflow}
  template:
    metadata:
      labels: {app: tabtransformer-mlflow}
    spec:
      containers:
        - name: mlflow
          image: tabtransformer:0.3.0
          command: [sh, infra/mlflow/serve.sh]
          envFrom:
            - secretRef: {name: tabtransformer-mlflow}
          env:
            - {name: PGHOST, value: tabtransformer-postgres}
            - {name: PGDATABASE, value: mlflow}
            - {name: PGUSER, value: mlflow}
            - name: MLFLOW_SERVER_ALLOWED_HOSTS
              value: "tabtransformer-mlflow:5000,localhost:*,127.0.0.1:*"
            - name: MLFLOW_AUTH_ADMIN_USERNAME
              valueFrom:
                secretKeyRef: {name: tabtransformer, key: MLFLOW_TRACKING_USERNAME}
            - name: MLFLOW_AUTH_ADMIN_PASSWORD
              valueFrom:
                secretKeyRef: {name: tabtransformer, key: MLFLOW_TRACKING_PASSWORD}
          readinessProbe:
            httpGet: {path: /health, port: 5000}
          resources:
            requests: {cpu: 250m}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tabtransformer-mlflow
spec:
  type: ClusterIP
  selector: {app: tabtransformer-mlflow}
  ports:
    - port: 5000
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tabtransformer-postgres
spec:
  serviceName: tabtransformer-postgres
  selector:
    matchLabels: {app: tabtransformer-postgres}
  template:
    metadata:
      labels: {app: tabtransformer-postgres}
    spec:
      containers:
        - name: postgres
          image: postgres:15
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/mlflow}  # a volume's root is not empty
            - {name: POSTGRES_USER, value: mlflow}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: tabtransformer-mlflow, key: PGPASSWORD}
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=mlflow]
          resources:
            requests: {cpu: 100m}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tabtransformer-postgres
spec:
  type: ClusterIP
  selector: {app: tabtransformer-postgres}
  ports:
    - port: 5432
