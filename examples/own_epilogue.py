"""An epilogue that no preset has gets its kernels, reference and error bound from one line of own_epilogue.yaml."""

import sys
from pathlib import Path

import torch

import mxgen
from mxgen import reference


def main() -> None:
    op = mxgen.load(Path(__file__).with_suffix(".yaml"))
    print(op)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(48, 256, dtype=torch.bfloat16, device=device)
    weight = torch.randn(96, 256, device=device)
    inputs = {
        "cap": torch.tensor(30.0, device=device),
        "gain": torch.rand(96, device=device),
        "skip": torch.randn(48, 96, dtype=torch.bfloat16, device=device),
    }
    y = op(x, mxgen.quantize(weight, "mxfp4"), inputs=inputs)

    operands = [reference.quantize(t.float().cpu().numpy(), format) for t, format in ((x, "bf16"), (weight, "mxfp4"))]
    values = {name: tensor.float().cpu().numpy() for name, tensor in inputs.items()}
    got = y.float().cpu().numpy()
    if mismatch := reference.check_matmul(got, *operands, out=op.spec.out, epilogue=op.spec.epilogue, inputs=values):
        sys.exit(f"The result differs from the reference: {mismatch}")
    print(f"The result on {device} is within the reference's error bound.")


if __name__ == "__main__":
    main()
