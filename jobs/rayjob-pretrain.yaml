# Pretrains on a one-GPU cluster of its own, which ends with the job. Edit the entrypoint's values.
# Needs KubeRay 1.6 and the Secret `tabtransformer`: see docs/guides/deploy.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tabtransformer-pretrain
spec:
  entrypoint: >-
    python jobs/pretrain.py pipelines/single-v100.yaml
    name=my-table
    workdir=s3://BUCKET/runs/my-table
    data.unlabeled=s3://BUCKET/shards/
    data.labeled=s3://BUCKET/labeled.parquet
    data.label=label
  backoffLimit: 2  # a retry resumes from the last checkpoint in the work directory
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: tabtransformer}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {disable-usage-stats: "true"}
      template:
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: tabtransformer:0.3.0
              envFrom:
                - secretRef: {name: tabtransformer}
              resources:
                limits: {cpu: 7, memory: 48Gi, nvidia.com/gpu: 1}
