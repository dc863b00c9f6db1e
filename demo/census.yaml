# `make demo` runs this, after prepare.py has written the data.
name: census
workdir: ../runs/census
data:
  unlabeled: ../runs/census/data/shards
  labeled: ../runs/census/data/labeled.parquet
  test: ../runs/census/data/test.parquet
  label: income
  categorical: [industry_code, occupation_code]  # codes that look like numbers; the rest is inferred
pretrain:
  steps: 800  # the default is 3,000; this keeps the demo near five minutes on two cores
finetune:
  budgets: [50, 200, 500]
