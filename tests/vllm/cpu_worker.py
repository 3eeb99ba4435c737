"""vLLM's CPU worker, without the compiled operators that its wheel lacks. With no KV cache, it only prefills."""

from unittest import mock

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.vllm.serving import attend


class Worker(CPUWorker):
    def __init__(self, *arguments, **options):
        for name in ("init_cpu_memory_env", "compute_slot_mapping_kernel_impl", "get_scheduler_metadata"):
            setattr(torch.ops._C, name, mock.Mock())
        torch.accelerator.empty_cache, Attention.forward = mock.Mock(), attend
        super().__init__(*arguments, **options)
