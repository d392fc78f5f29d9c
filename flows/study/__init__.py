"""Studies: a grid of training runs on local processes or a Ray cluster, and the report that compares them."""
