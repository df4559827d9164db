from models.conftest import _small_tensors_and_quiet_deprecations  # noqa: F401
