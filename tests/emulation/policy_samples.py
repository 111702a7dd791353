"""One valid call for every op in the policy table."""

from typing import NamedTuple

import torch


class Float(NamedTuple):
    """Stands for a floating tensor, whose dtype and device the test chooses."""

    shape: tuple[int, ...]


class Index(NamedTuple):
    """Stands for an integer tensor of zeros."""

    shape: tuple[int, ...]


def F(*shape):
    return Float(shape)


V, M, B, IMAGE, VOLUME = F(3), F(3, 3), F(3, 3, 3), F(3, 3, 3, 3), F(3, 3, 3, 3, 3)
LABELS = Index((3,))
CONV = (IMAGE, IMAGE, V, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)

_GROUPS = {
    "acos asin cosh erfinv exp expm1 log log10 log1p log2 reciprocal rsqrt sinh softplus tan": (M,),
    "linalg_matrix_sqrth nuclear_norm pdist prod sum norm.Scalar linalg_vector_norm linalg_matrix_norm.str_ord": (M,),
    "mm matmul linalg_vecdot pow.Tensor_Tensor atan2 cdist cosine_similarity dist kl_div": (M, M),
    "binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss huber_loss": (M, M),
    "l1_loss mse_loss smooth_l1_loss soft_margin_loss": (M, M),
    "addmm linear addcdiv addcmul margin_ranking_loss triplet_margin_loss": (M, M, M),
    "cumprod cumsum log_softmax.int softmax.int prod.dim_int pow.Tensor_Scalar linalg_matrix_norm": (M, 1),
    "frobenius_norm.dim nuclear_norm.dim sum.dim_IntList logsumexp": (B, [0, 1]),
    "mv prelu": (M, V),
    "dot vdot": (V, V),
    "cross": (M, M, 1),
    "bmm": (B, B),
    "baddbmm": (B, B, B),
    "addbmm": (M, B, B),
    "addmv": (V, M, V),
    "addr": (M, V, V),
    "chain_matmul linalg_multi_dot": ([M, M, M],),
    "einsum": ("ij,ij->ij", [M, M]),
    "tensordot": (M, M, [1], [0]),
    "bilinear": (M, M, B, V),
    "conv1d conv_transpose1d conv_tbc": (B, B, V),
    "conv2d conv_transpose2d.input": (IMAGE, IMAGE, V),
    "conv3d conv_transpose3d.input": (VOLUME, VOLUME, V),
    "convolution": CONV,
    "_convolution": (*CONV, False, False, True, True),
    "_convolution.deprecated": (*CONV, False, False, True),
    "cudnn_convolution": (IMAGE, IMAGE, [0, 0], [1, 1], [1, 1], 1, False, False, True),
    "cudnn_convolution_transpose": (IMAGE, IMAGE, [0, 0], [0, 0], [1, 1], [1, 1], 1, False, False, True),
    "_thnn_fused_lstm_cell": (F(3, 12), F(3, 12), M),
    "_thnn_fused_gru_cell": (F(3, 9), F(3, 9), M),
    "lstm_cell": (M, [M, M], F(12, 3), F(12, 3)),
    "gru_cell": (M, M, F(9, 3), F(9, 3)),
    "rnn_relu_cell rnn_tanh_cell": (M, M, M, M),
    "scaled_dot_product_attention _scaled_dot_product_flash_attention": (IMAGE, IMAGE, IMAGE),
    "pow.Scalar": (2, M),
    "norm.ScalarOpt_dim": (M, 2, [1]),
    "renorm": (M, 2, 0, 1.0),
    "layer_norm rms_norm": (M, [3], V),
    "native_layer_norm": (M, [3], V, V, 1e-5),
    "group_norm": (B, 1, V, V),
    "cosine_embedding_loss": (M, M, V),
    "nll_loss multi_margin_loss": (M, LABELS),
    "nll_loss2d": (IMAGE, Index((3, 3, 3))),
    "multilabel_margin_loss": (M, Index((3, 3))),
    "poisson_nll_loss": (M, M, True, False, 1e-8, 1),
    "upsample_nearest1d _upsample_nearest_exact1d": (B, [4]),
    "upsample_nearest2d _upsample_nearest_exact2d": (IMAGE, [4, 4]),
    "upsample_nearest3d _upsample_nearest_exact3d": (VOLUME, [4, 4, 4]),
    "upsample_linear1d": (B, [4], False),
    "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa": (IMAGE, [4, 4], False),
    "upsample_trilinear3d": (VOLUME, [4, 4, 4], False),
    "grid_sampler": (IMAGE, F(3, 3, 3, 2), 1, 0, False),
    "index_put": (M, [LABELS], M),
    "scatter_add": (M, 0, Index((3, 3)), M),
}

SAMPLES = {name: args for names, args in _GROUPS.items() for name in names.split()}


def materialize(sample, dtypes, device):
    """Build the arguments of `sample`, taking the dtype of each floating tensor from the iterator `dtypes`."""
    if isinstance(sample, Float):
        return torch.full(sample.shape, 0.5, dtype=next(dtypes), device=device)
    if isinstance(sample, Index):
        return torch.zeros(sample.shape, dtype=torch.int64, device=device)
    if isinstance(sample, list | tuple):
        return [materialize(item, dtypes, device) for item in sample]
    return sample
