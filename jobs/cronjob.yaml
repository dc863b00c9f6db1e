# Runs `schedule` every night at three. Write your own in the same way, and see docs/guides/deploy.md:
#   tabtransformer schedule demo/census-s3.yaml --cron '0 3 * * *' \
#     --address http://tabtransformer-head-svc:8265
apiVersion: v1
kind: ConfigMap
metadata:
  name: census-schedule
data:
  pipeline.yaml: |
    name: census
    workdir: s3://tabtransformer/census/run
    data:
      unlabeled:
      - s3://tabtransformer/census/data/shards
      labeled:
      - s3://tabtransformer/census/data/labeled.parquet
      test:
      - s3://tabtransformer/census/data/test.parquet
      label: income
      categorical:
      - industry_code
      - occupation_code
    pretrain:
      objective: both
      steps: 800
      batch_size: 192
      learning_rate: 0.005
      optimizer: muon
      schedule: one_cycle
      weight_decay: 0.01
      corruption_rate: 0.2
      corruption: dynamic
      replacement: frequency
      rtd_head: per_column
      shuffle_rows: 262144
      log_every: 125
      checkpoint_every: 100
      continue_from: null
    finetune:
      head: auto
      C: 0.15
      learning_rate: 0.0001
      patience: 15
      max_epochs: 200
      hints: null
      budgets:
      - 50
      - 200
      - 500
      backbone: null
      threshold: null
      base_rate: null
    report:
      draws: 1
      baselines:
      - linear
      - boosted_trees
    compute:
      workers: 2
      gpu: false
      cpus_per_worker: null
      precision: auto
      max_restarts: 3
      cpus_per_finetune: 1
      gpu_options: []
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: census-schedule
spec:
  schedule: 0 3 * * *
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 1
      template:
        spec:
          restartPolicy: Never
          containers:
          - name: schedule
            image: tabtransformer:0.3.0
            command:
            - tabtransformer
            - schedule
            - /pipeline/pipeline.yaml
            args:
            - --address
            - http://tabtransformer-head-svc:8265
            envFrom:
            - secretRef:
                name: tabtransformer
            volumeMounts:
            - name: pipeline
              mountPath: /pipeline
            resources:
              requests:
                cpu: 250m
                memory: 1Gi
          volumes:
          - name: pipeline
            configMap:
              name: census-schedule
