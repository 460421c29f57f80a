"""int8 in blocks: shardmill's own layers for x86, and the programs that are cut from a graph."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from shardmill.embed.blocks.attention import BlockAttention, _kernel, code_attention
from shardmill.embed.blocks.codes import INT8, INT16, encoder
from shardmill.embed.blocks.from_onnx import block_program
from shardmill.embed.blocks.kernels import ACTIVATIONS, multiplier
from shardmill.embed.blocks.layer import BlockLayer, code_layer
from shardmill.embed.blocks.program import BlockProgram
from shardmill.embed.onnx.graph import Graph
from shardmill.embed.onnx.sessions import Session, fold_constants
from shardmill.embed.onnx.small_input_rewrites import flatten_small_convs, take_batches
from support.cpus import cpu_without
from support.embedding import needs_blocks

pytestmark = needs_blocks
CODINGS = [INT8, INT16]
FUNCTIONS = {"": lambda x: x, "Relu": torch.relu, "Gelu": nn.functional.gelu}


def run(work, inputs, shape):
    out, scratch = np.full(shape, np.nan, np.float32), []

    def room(size):
        scratch.append(np.full(size + 64, 0xFF, np.uint8))
        return scratch[-1][:size]

    work.bind(inputs, [out], room)()
    assert all((each[-64:] == 0xFF).all() for each in scratch)
    return out


def through_layer(values, weights, bias, activation="", residual=None, coding=INT8):
    sources = np.arange(len(values))[:, None]
    layer = BlockLayer(**code_layer(weights[:, None], bias, sources, activation, coding))
    return run(layer, [values] if residual is None else [values, residual], (len(values), len(weights)))


def attended(queries, keys, values, heads, scale):
    attention = BlockAttention(**code_attention(keys.shape[-1], heads, scale))
    return run(attention, [queries, keys, values], queries.shape)


def normal(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@given(
    rows=st.integers(1, 23),
    inputs=st.sampled_from([16, 48, 128, 144, 384]),
    outputs=st.sampled_from([16, 64, 80]),
    activation=st.sampled_from(ACTIVATIONS),
    summed=st.booleans(),
    coding=st.sampled_from(CODINGS),
    seed=st.integers(0, 99),
)
def test_a_layer_is_close_to_the_float_product(rows, inputs, outputs, activation, summed, coding, seed):
    values, weights, bias, residual = normal(
        seed, (rows, inputs), (outputs, inputs), outputs, (rows, outputs)
    )
    weights /= inputs**0.5
    found = through_layer(values, weights, bias, activation, residual if summed else None, coding)
    expected = FUNCTIONS[activation](torch.from_numpy(values @ weights.T + bias + summed * residual))
    np.testing.assert_allclose(found, expected, atol=0.15 if coding == INT8 else 0.002)
    assert np.abs(found - expected.numpy()).mean() < 0.03


@pytest.mark.parametrize("coding", CODINGS)
@given(live=st.integers(1, 128), inputs=st.sampled_from([128, 256]), scale=st.sampled_from([1e-9, 1, 1e9]))
def test_the_largest_sums_do_not_overflow(coding, live, inputs, scale):
    """Equal magnitudes all round one way, and a row times itself is the largest product of its length."""
    signs = np.sign(normal(live, (14, inputs))[0])
    weights = np.vstack([signs, np.ones((1, inputs)), -np.ones((1, inputs))]).astype(np.float32)
    weights[:, live:] = 0
    values = weights * np.float32(scale)
    found = through_layer(values, weights, np.zeros(16, np.float32), coding=coding)
    np.testing.assert_allclose(found, values @ weights.T, atol=0.06 * live * scale)


@pytest.mark.parametrize("channel", [0, 5, 10, 31])
def test_a_row_of_zeros_gives_the_bias_and_a_nan_spoils_only_its_own_row(channel):
    values, weights, bias = normal(0, (7, 32), (16, 32), 16)
    clean = through_layer(values, weights, bias)
    values[2], values[4, channel] = 0, np.nan
    found = through_layer(values, weights, bias)
    np.testing.assert_array_equal(found[2], bias)
    assert np.isnan(through_layer(values, weights, bias, "Relu")[4]).all()
    np.testing.assert_array_equal(found[[0, 1, 3, 5, 6]], clean[[0, 1, 3, 5, 6]])


@given(
    queries=st.sampled_from([1, 5, 32, 50]),
    keys=st.sampled_from([1, 2, 7, 8, 65]),
    heads=st.integers(1, 3),
    width=st.sampled_from([16, 48, 64, 160]),
    sharpness=st.sampled_from([0, 0.1, 1]),
    seed=st.integers(0, 99),
)
def test_attention_is_close_to_torchs(queries, keys, heads, width, sharpness, seed):
    operands = normal(seed, *[(1, count, heads * width) for count in (queries, keys, keys)])
    split = (torch.from_numpy(each).unflatten(2, (heads, width)).transpose(1, 2) for each in operands)
    expected = nn.functional.scaled_dot_product_attention(*split, scale=sharpness).transpose(1, 2).flatten(2)
    np.testing.assert_allclose(attended(*operands, heads, sharpness), expected, atol=0.006)


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_attention_to_one_token_or_to_all_alike_does_not_overflow(size):
    keys = np.eye(64, dtype=np.float32)[None] * np.float32(size)
    queries, values = keys * np.float32(200 / size**2), np.repeat(keys[:, :1], 64, 1)
    np.testing.assert_allclose(attended(queries, keys, -keys, 1, 1), -keys, atol=1e-4 * size)
    np.testing.assert_allclose(attended(0 * queries, keys, values, 1, 1), values, atol=1e-4 * size)


@pytest.mark.parametrize("spoiled", range(3))
def test_a_nan_comes_through_attention(spoiled):
    operands = normal(0, *[(1, 9, 32)] * 3)
    operands[spoiled][0, 3, 18] = np.nan
    found = attended(*operands, 2, 0.25)
    assert np.isnan(found[0, 3, 16:]).all() and np.isfinite(found[..., :16]).all()


@pytest.mark.parametrize("missing", ["vnni", "avx512|avx10", "vnni|avx512|avx10"])
def test_a_cpu_with_fewer_instructions_gives_the_same_bits(missing):
    def results():
        operands = normal(0, (33, 256), (128, 256), 128)
        layers = [through_layer(*operands, "Gelu", coding=coding) for coding in CODINGS]
        return [*layers, attended(*normal(0, *[(1, 37, 128)] * 3), 2, 0.125)]

    with cpu_without(missing, encoder, multiplier, _kernel):
        found = results()
    np.testing.assert_equal(found, results())


class Convs(nn.Module):
    def __init__(self, **middle):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.inner = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, padding=1)
        self.middle = nn.Conv2d(16, 32, **middle)

    def forward(self, pictures):
        values = self.stem(pictures.permute(0, 3, 1, 2).float() / 128 - 1)
        for _ in range(2):  # the first block is never rounded to eight bits
            values = torch.relu(self.inner(values) + values)
        return self.middle(values).flatten(1)


def exported(network, pictures):
    torch.onnx.export(network, (torch.from_numpy(pictures[:1]),), file := io.BytesIO(), dynamo=False)
    graph = Graph(fold_constants(file.getvalue()))
    take_batches(graph)
    return graph


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("sides", "middle"),
    [
        ((9, 7), {"kernel_size": 3, "padding": 1}),
        ((9, 7), {"kernel_size": (1, 3), "stride": (2, 3), "padding": (0, 2)}),
        ((9, 7), {"kernel_size": 3, "dilation": 2, "padding": 1, "bias": False}),
        ((9, 7), {"kernel_size": 3, "stride": 2, "padding": "valid"}),
        ((2, 2), {"kernel_size": 3, "padding": 1}),
        ((2, 2), {"kernel_size": 3, "padding": 1, "stride": 2}),
    ],
)
def test_a_batch_of_small_pictures_gets_the_convolutions_of_torch(sides, middle):
    network = Convs(**middle).eval()
    pictures = np.random.default_rng(0).integers(256, size=(16, *sides, 3), dtype=np.uint8)
    expected = network(torch.from_numpy(pictures)).detach().numpy()
    rounded = BlockProgram(block_program(exported(network, pictures)))(pictures)
    assert 1e-4 < np.linalg.norm(rounded - expected) / np.linalg.norm(expected) < 0.03
    flatten_small_convs(graph := exported(network, pictures))
    np.testing.assert_allclose(Session(graph.serialize())(pictures), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_network_with_grouped_convolutions_is_left_to_onnx_runtime():
    assert block_program(exported(Convs(kernel_size=3, groups=16), np.zeros((1, 8, 8, 3), np.uint8))) == b""
