"""CUDA autocast's cast policy, as a table. It follows the op lists in torch's `ATen/autocast_mode.h`."""

import enum


class Cast(enum.Enum):
    """What autocast does to an op. No rule touches fp64 or integer tensors."""

    LOWER_PRECISION = "cast the inputs to the autocast dtype"
    FP32 = "cast the inputs to fp32"
    FP32_SET_OPT_DTYPE = "pass dtype=float32, unless the caller chose a dtype"
    FP32_APPEND_DTYPE = "call the overload that takes a dtype, with float32"
    PROMOTE = "cast the inputs to the widest dtype among them"
    BANNED = "raise"


_OPS = {
    Cast.LOWER_PRECISION: """
        addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear matmul mm mv

        _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
        conv_transpose3d.input convolution cudnn_convolution cudnn_convolution_transpose

        _thnn_fused_gru_cell _thnn_fused_lstm_cell gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell

        _scaled_dot_product_flash_attention scaled_dot_product_attention prelu
    """,
    Cast.FP32: """
        acos asin cosh erfinv exp expm1 log log10 log1p log2 logsumexp pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
        reciprocal rsqrt sinh softplus tan

        group_norm layer_norm native_layer_norm rms_norm

        cdist cosine_similarity dist frobenius_norm.dim linalg_matrix_sqrth nuclear_norm nuclear_norm.dim pdist renorm

        binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss kl_div l1_loss
        margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d poisson_nll_loss
        smooth_l1_loss soft_margin_loss triplet_margin_loss

        _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
        upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    """,
    Cast.FP32_SET_OPT_DTYPE: """
        cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int prod
        prod.dim_int softmax.int sum sum.dim_IntList
    """,
    Cast.FP32_APPEND_DTYPE: "norm.Scalar norm.ScalarOpt_dim",
    Cast.PROMOTE: "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot",
    Cast.BANNED: "binary_cross_entropy",
}

POLICY = {op: cast for cast, ops in _OPS.items() for op in ops.split()}
"""ATen op, as `name` or `name.overload`, to its rule. Any other op runs in the dtypes that it is given."""

OVERLOAD_WITH_DTYPE = {"norm.Scalar": "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim": "norm.ScalarOpt_dim_dtype"}
"""Where each `FP32_APPEND_DTYPE` op is sent."""
