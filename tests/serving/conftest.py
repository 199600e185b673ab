from tests.device.conftest import linear, strict_promotion  # noqa: F401
