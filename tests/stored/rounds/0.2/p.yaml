name: t
data: {unlabeled: shards, labeled: labels, label: y, task: regression}
