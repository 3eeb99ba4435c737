"""`--quantization mxgen` for vLLM. Only `config`, `linear`, `experts` and `unpacked` import that library."""


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from mxgen.integrations.vllm.config import MxgenQuantizationConfig

    register_quantization_config("mxgen")(MxgenQuantizationConfig)
