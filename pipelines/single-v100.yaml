# The paper's machine: 8 CPUs, 60 GB of memory and one V100 with 16 GB.
# The sizes are estimates that have not run on a GPU: see docs/guides/gpu.md.
name: my-table  # registers my-table-backbone, my-table-50, my-table-200, my-table-500
recipe: default
data:
  unlabeled: shards/
  labeled: labeled.parquet
  label: label
pretrain:
  objective: both
  steps: 10000
  batch_size: 2048  # a wide table's goes through the card in parts
  learning_rate: 0.015  # for that batch
  shuffle_rows: 1048576
  log_every: 250
  checkpoint_every: 1000
finetune:
  budgets: [50, 200, 500]
compute:
  workers: 1
  gpu: true
  cpus_per_worker: 2
  precision: auto  # on a V100, fp16 with loss scaling
