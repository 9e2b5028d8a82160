"""The ops behind torch's fused attention, as a dispatch mode sees them. One that is not listed is only recomputed."""

from typing import Any

_FUSED = {
    "aten::_flash_attention_forward",
    "aten::_scaled_dot_product_cudnn_attention",
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
}


def is_attention_without_dropout(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    schema = getattr(op, "_schema", None)
    if schema is None or schema.name not in _FUSED:
        return False
    names = [each.name for each in schema.arguments]
    return "dropout_p" in names and not (dict(zip(names, args, strict=False)) | kwargs).get("dropout_p")
