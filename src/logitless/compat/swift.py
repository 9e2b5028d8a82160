"""The private names of ms-swift that its plugin wraps or sets. `wrapping.require` names any that has moved."""

CHECK_LIGER, CHECK_GRPO, PREPARE_LOSS = "_init_liger", "_check_grpo", "_prepare_liger_loss"
ACCURACY, LOG_PROBS, HAS_LIGER = "_compute_acc", "_get_logps_via_local_forward", "_liger_kernel_available"
