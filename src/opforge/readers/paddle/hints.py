"""Attributes that exporters write on many operators, and that are not part of what an operator computes."""

from typing import Any

IGNORED = frozenset(
    (
        # Where and how a kernel runs.
        *("exhaustive_search", "force_cpu", "inplace", "mkldnn_data_type", "onednn_data_type", "place", "place_type"),
        *("use_addto", "use_cudnn", "use_mkldnn", "use_onednn", "workspace_size_MB", "x_data_format", "y_data_format"),
        # Notes for Paddle's own passes.
        *("chunk_id", "in_dtype", "infer_flags", "is_test", "op_role", "persistable", "stop_gradient", "struct_name"),
        # Ranges measured for a later quantisation, and the scales of int8 kernels, which `use_quantizer` turns on.
        *("out_threshold", "with_quant_attr", "force_fp32_output", "Scale_in", "Scale_in_eltwise", "Scale_out"),
        *("Scale_weights", "Scale_x", "Scale_y", "scale_out", "scale_x", "scale_y"),
        # The constants of fused activations, which `NEUTRAL` keeps off.
        *("fuse_alpha", "fuse_beta", "fuse_brelu_threshold"),
        # How a table is stored and trained on parameter servers.
        *("entry", "entry_config", "epmap", "grad_inplace", "height_sections", "is_distributed", "is_sparse"),
        *("remote_prefetch", "slot", "sparse", "table_class", "table_names", "trainer_id"),
    )
)

# Where an operator's block is, and which of its variables Paddle's executor keeps.
OF_BLOCKS = frozenset(("skip_eager_deletion_vars", "sub_block"))

# What Paddle's optimisation passes set when they fuse operators. Only the value that means "off" is accepted.
NEUTRAL: dict[str, Any] = {
    "fuse_activation": "",
    "fuse_brelu": False,
    "fuse_relu": False,
    "fuse_relu_before_depthwise_conv": False,
    "fuse_residual_connection": False,
    "fuse_with_relu": False,
    "head_number": 1,
    "use_quantizer": False,
    **{f"fused_{step}_{slot}": [] for step in ("reshape", "transpose") for slot in ("X", "Y", "Out")},
}
