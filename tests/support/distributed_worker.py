"""One of two gloo processes: `python -m tests.support.distributed_worker RANK FOLDER`. It saves each case's result."""

import datetime
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import mxgen
from tests.support.tiny_models import mlp

# Each rank's 128 tokens fill whole groups, so the casts along tokens equal those of one process.
BATCH = torch.randn(256, 160, generator=torch.Generator().manual_seed(2))
FORMATS = ("mxfp4", "nvfp4", "fp8_128x128")


def build(name, seed=0):
    model = mlp(seed, torch.float32)
    if name in ("mxfp4", "nvfp4"):  # frozen packed layers between trainable ones, as with LoRA
        return torch.nn.Sequential(torch.nn.LayerNorm(160), mxgen.nn.convert(model, name), torch.nn.Linear(48, 8))
    return mxgen.nn.convert_for_training(model, name.removesuffix(" training"))


def gradients(model, x):
    """Those of the second of two passes, since the first leaves caches and freed buffers behind."""
    for _ in range(2):
        model.zero_grad()
        torch.manual_seed(0)
        model(x).square().mean().backward()
    grads = [p.grad for p in model.parameters() if p.requires_grad]
    return [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]


def ddp(name, rank):
    # Rank 1 starts from other weights, which DDP must replace, packed ones included.
    return gradients(torch.nn.parallel.DistributedDataParallel(build(name, seed=rank)), BATCH.chunk(2)[rank])


def fsdp(name, rank):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.fsdp import fully_shard

    model, mesh = build(name), dist.init_device_mesh("cpu", (2,))
    whole = {key: value.clone() for key, value in model.state_dict().items()}
    packed = {p for p in model.parameters() if not p.is_floating_point()}
    ignored = packed if torch.__version__ < (2, 13) else set()  # torch 2.11 cannot shard integers
    for module in [*(m for m in model.modules() if isinstance(m, torch.nn.Linear)), model]:
        fully_shard(module, mesh=mesh, ignored_params=ignored)
    assert all(
        2 * p.to_local().shape[0] == p.shape[0] for p in set(model.parameters()) - ignored if p.shape[0] % 2 == 0
    )
    torch.testing.assert_close(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), whole)
    return gradients(model, BATCH.chunk(2)[rank])


def weights(format):
    torch.manual_seed(0)
    return mxgen.quantize(torch.randn(256, 160) / 16, format), mxgen.quantize(torch.randn(48, 256) / 16, format)


def through(up, down):
    return mxgen.nn.Linear.from_qtensor(down)(mxgen.nn.Linear.from_qtensor(up)(BATCH).relu())


def tensor_parallel(format, rank):
    (up, down), mine = weights(format), slice(128 * rank, 128 * (rank + 1))
    y = through(up[mine], down[:, mine])
    dist.all_reduce(y)
    return y


MODELS = ("mxfp4", "nvfp4", "mxfp8", "fp8_block", "nvfp4 training")
CASES = [(wrapper, name) for wrapper in (ddp, fsdp) for name in MODELS] + [(tensor_parallel, f) for f in FORMATS]


def main(rank, folder):
    store, patience = dist.FileStore(str(folder / "store"), 2), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=patience)
    results = {}
    for case, name in CASES:
        try:
            results[case.__name__, name] = case(name, rank)
        except Exception:
            results[case.__name__, name] = traceback.format_exc()
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
