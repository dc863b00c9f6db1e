# The demo on the servers of `make stack`: see docs/guides/cluster.md.
name: census
workdir: s3://tabtransformer/census/run
data:
  unlabeled: s3://tabtransformer/census/data/shards
  labeled: s3://tabtransformer/census/data/labeled.parquet
  test: s3://tabtransformer/census/data/test.parquet
  label: income
  categorical: [industry_code, occupation_code]
pretrain:
  steps: 800
  checkpoint_every: 100
finetune:
  budgets: [50, 200, 500]
report:
  draws: 1
  baselines: [linear, boosted_trees]
compute:
  workers: 2
