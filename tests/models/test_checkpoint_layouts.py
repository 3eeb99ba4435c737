"""Each publisher's names and shapes, and the entries that come with them."""

import pytest
import torch

import mxgen
from mxgen.nn import convert
from tests.models.test_checkpoint import nvfp4_ones, written
from tests.models.test_checkpoint_gaps import configured
from tests.support.tiny_models import values


@pytest.mark.parametrize(
    "extra", ["k_proj.k_scale", "k_proj.k_bias", "k_proj.output_scale", "v_scale", "kv_fake_quantizer.qscale_act"]
)
def test_kv_cache_scales_do_not_stop_a_load(extra, tmp_path):
    file = written(tmp_path, nvfp4_ones("attn.k_proj", 0.5, "modelopt") | {f"attn.{extra}": torch.tensor(3.0)})
    attention = torch.nn.ModuleDict({"k_proj": torch.nn.Linear(64, 64, bias=False)})
    model = convert(torch.nn.ModuleDict({"attn": attention}), "nvfp4")
    for names in (None, "attn.*"):
        model.load_state_dict(mxgen.load_checkpoint(file, names=names))
    assert (values(attention.k_proj.weight) == 0.5).all()
    assert mxgen.load_checkpoint(file, names=f"*{extra}") == {f"attn.{extra}": 3}


def test_a_models_own_parameter_may_have_such_a_name(tmp_path):
    own = convert(torch.nn.Sequential(torch.nn.Linear(64, 64)), "nvfp4").state_dict()
    written(tmp_path, own | {"attn.k_scale": torch.ones(4)})
    assert "attn.k_scale" in mxgen.load_checkpoint(tmp_path)
    configured(tmp_path, {"kv_cache_scheme": {"num_bits": 8, "type": "float"}})
    assert "attn.k_scale" not in mxgen.load_checkpoint(tmp_path)
