# One CPU worker on a private Ray, with MLflow in SQLite under the work directory.
# Copy this file and edit `name` and `data`, or override them on the command line.
name: my-table  # registers my-table-backbone, my-table-50, my-table-200, my-table-500
recipe: default
data:
  unlabeled: shards/
  labeled: labeled.parquet
  label: label
pretrain:
  objective: both
  steps: 3000
  batch_size: 192
finetune:
  budgets: [50, 200, 500]
compute:
  workers: 1
  gpu: false
