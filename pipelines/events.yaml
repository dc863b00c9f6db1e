# From a purchase log with no labels to scored customers: see docs/guides/events.md.
# `python demo/purchases.py runs/events` writes this log. For your own, edit `name` and `data`.
name: events
workdir: ../runs/events
data:
  as_of: 2026-03-01  # only earlier purchases count
  related:  # with no `unlabeled`, there is a row for each customer of the first table
    purchases: {path: ../runs/events/purchases, by: customer_id, time: bought_at}
    products: {path: ../runs/events/products.csv, by: product_id, of: purchases}
  labeled: ../runs/events/labels  # `select` writes its rounds here
  label: churned
  classes: ["yes", "no"]
pretrain:
  steps: 600
finetune:
  budgets: [all]
