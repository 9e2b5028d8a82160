from tests.ops.head.fp8_calls import matmuls  # noqa: F401
