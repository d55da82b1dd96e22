"""vLLM's plugin entry point. It runs in every process of every vLLM, so it stays out of `fused_mqa`, which is heavy."""

BACKEND = "fused_mqa.integrations.vllm.FusedMqaBackend"


def register() -> None:
    """`--attention-backend CUSTOM` is then ours, unless another plugin has it. VLLM_PLUGINS=fused_mqa settles that."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, BACKEND)
