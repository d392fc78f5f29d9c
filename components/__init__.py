"""The pipeline's components, as plain typed Python that imports neither Prefect nor MLflow."""
