# Four GPU workers, on one machine or on the Ray cluster at RAY_ADDRESS.
# On a cluster, the data and the work directory must be where every node can reach them.
# The sizes are estimates that have not run on a GPU: see docs/guides/gpu.md.
name: my-table  # registers my-table-backbone, my-table-50, my-table-200, my-table-500
recipe: default
data:
  unlabeled: shards/
  labeled: labeled.parquet
  label: label
pretrain:
  objective: both
  steps: 20000
  batch_size: 8192  # over all workers
  learning_rate: 0.015  # for that batch
  shuffle_rows: 1048576
  log_every: 250
  checkpoint_every: 1000
finetune:
  budgets: [50, 200, 500]
compute:
  workers: 4
  gpu: true
  cpus_per_worker: 2
