"""`griplab up`: the Prefect and MLflow UIs, the schedules, and the runner for deployed flows."""
