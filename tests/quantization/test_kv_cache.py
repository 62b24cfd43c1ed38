"""`kv_cache_quant_configs`, for an op that writes a cache and for attention."""

import io

import pytest
import torch
from quantizer_support import Function, assert_same, batch, both_modes
from torch import Tensor, nn

import qk
from language_models import TOKENS, tiny
from qk.quantization import ModuleQuantizerConfig, QuantizationSpec, Quantizer, QuantizerConfig
from qk.quantization.config import KVCacheQuantConfig, OpQuantizerConfig, QATSchedule

pytestmark = pytest.mark.filterwarnings("error::UserWarning:qk")

INT4 = QuantizationSpec(dtype=torch.int4)


@torch.library.custom_op("qk_tests::append_to_cache", mutates_args=())
def append_to_cache(cache: Tensor, new: Tensor) -> Tensor:
    return torch.cat([cache, new])


append_to_cache.register_fake(lambda cache, new: torch.cat([cache, new]))


def decoder():
    return Function(
        lambda self, x, cache: torch.ops.qk_tests.append_to_cache(cache, self.key(x)), key=nn.Linear(8, 8)
    )


def caching(mode, op="append_to_cache", index=1, global_config=None, **options):
    caches = {op: KVCacheQuantConfig(OpQuantizerConfig({index: INT4}, None, None), **options)}
    config = QuantizerConfig(global_config, execution_mode=mode, kv_cache_quant_configs=caches)
    assert QuantizerConfig.from_yaml(io.StringIO(config.to_yaml())) == config
    return config


@both_modes
@pytest.mark.parametrize(
    "others", [None, ModuleQuantizerConfig(None, None, None, op_type_config={"append_to_cache": None})]
)
def test_it_rounds_what_is_stored_whatever_else_the_config_says(mode, others, recwarn):
    model, inputs = decoder(), (batch(0), batch(1))
    keys = model.key(inputs[0])
    quantizer = Quantizer(model, caching(mode, global_config=others))
    prepared = quantizer.prepare(inputs)
    (only,) = quantizer.quantizers().values()
    expected = torch.cat([inputs[1], qk.fake_quant(keys, only.scale, None, -8, 7, divide=True)])
    assert expected[6:].unique().numel() <= 16
    for each in (prepared, quantizer.finalize()):
        assert_same(each(*inputs), expected)


@both_modes
def test_it_follows_its_schedule(mode):
    quantizer = Quantizer(decoder(), caching(mode, qat_schedule=QATSchedule(enable_fake_quant=1)))
    prepared = quantizer.prepare(inputs := (batch(0), batch(1)))
    with quantizer.training_mode():
        assert prepared(*inputs)[6:].unique().numel() == 48
        quantizer.step()
        assert prepared(*inputs)[6:].unique().numel() <= 16


@both_modes
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": "append_to_cash"}, "'append_to_cash', which applies to nothing"),
        ({"index": 2}, "an entry for 2"),
    ],
)
def test_an_op_or_an_input_that_is_not_there_is_an_error(mode, options, message):
    with pytest.raises(ValueError, match=message):
        Quantizer(decoder(), caching(mode, **options)).prepare((batch(0), batch(1)))


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (({"*": INT4}, None, None), "index of the keys"),
        (({1: None}, None, None), "index of the keys"),
        (({1: INT4},), "op_output_spec must be None"),
    ],
)
def test_bad_configs(specs, message):
    with pytest.raises(ValueError, match=message):
        KVCacheQuantConfig(OpQuantizerConfig(*specs))


@pytest.mark.integration
def test_a_language_model_trains_as_it_decodes_from_a_rounded_cache():
    from transformers import DynamicCache

    class RoundedCache(DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(*(qk.block_fake_quant(x, "q4_0") for x in (keys, values)), *args, **kwargs)

    model, device = (
        Quantizer(tiny(), QuantizerConfig.presets.llm("q8_0", kv_cache=format)).prepare(TOKENS)
        for format in ("q4_0", None)
    )
    trained, cache = model(TOKENS, use_cache=False).logits, RoundedCache()
    assert_same(device(TOKENS, None, None, RoundedCache()).logits, trained)
    decoded = torch.cat([device(token, None, None, cache).logits for token in TOKENS.split(1, 1)], 1)
    torch.testing.assert_close(decoded, trained)
    assert not torch.allclose(device(TOKENS).logits, trained, atol=1e-4)

    with pytest.raises(ValueError, match='attn_implementation="sdpa"'):
        Quantizer(
            tiny(attn_implementation="eager"), QuantizerConfig.presets.llm("q8_0", kv_cache="q8_0")
        ).prepare(TOKENS)
