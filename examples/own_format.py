"""A format that nobody has named gets its casts, matmul, reference and layers from own_format.yaml alone."""

import sys
from pathlib import Path

import torch

import mxgen
from mxgen import reference
from mxgen.formats import BF16


def main() -> None:
    op = mxgen.load(Path(__file__).with_suffix(".yaml"))
    format = op.spec.a.format
    print(f"{format.name}: {len(op.source(target='sm_90').splitlines())} lines of CUDA for sm_90")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(48, 256, dtype=torch.bfloat16, device=device)
    layer = torch.nn.Linear(256, 96, bias=False, dtype=torch.bfloat16, device=device).requires_grad_(False)
    y = op(mxgen.quantize(x, format), mxgen.quantize(layer.weight, format))

    operands = [reference.quantize(t.float().cpu().numpy(), format) for t in (x, layer.weight)]
    if mismatch := reference.check_matmul(y.float().cpu().numpy(), *operands, out=BF16):
        sys.exit(f"The product differs from the reference: {mismatch}")
    print(f"The product on {device} is within the reference's error bound.")
    print(mxgen.nn.convert(layer, weight=format, activation=format))


if __name__ == "__main__":
    main()
