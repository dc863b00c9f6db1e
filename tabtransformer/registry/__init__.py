"""Logging, registering and loading: the only package that imports MLflow."""

import os

# Unless the user says otherwise, MLflow contacts the tracking store and nothing else.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
