# Fine-tunes every budget on a CPU cluster of its own. Use the values of rayjob-pretrain.yaml.
# Needs KubeRay 1.6 and the Secret `tabtransformer`: see docs/guides/deploy.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tabtransformer-finetune
spec:
  entrypoint: >-
    python jobs/finetune.py pipelines/single-v100.yaml
    name=my-table
    workdir=s3://BUCKET/runs/my-table
    data.unlabeled=s3://BUCKET/shards/
    data.labeled=s3://BUCKET/labeled.parquet
    data.label=label
  entrypointNumCpus: 1
  backoffLimit: 2  # a retry skips the budgets that are done
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: tabtransformer}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: ray
              image: tabtransformer:0.3.0
              envFrom:
                - secretRef: {name: tabtransformer}
              resources:
                limits: {cpu: 2, memory: 12Gi}
