"""Files of labels and the rounds of `select`: each label, with the row that it is about."""
