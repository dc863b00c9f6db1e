"""How well a backbone fills gaps and finds wrong cells, beside the usual tools."""
