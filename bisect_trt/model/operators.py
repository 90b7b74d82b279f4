"""What the search needs to know about families of operators."""

from .graph import Node

QUANTIZERS = frozenset({"QuantizeLinear", "TRT_FP8QuantizeLinear", "TRT_INT4QuantizeLinear"})
DEQUANTIZERS = frozenset({"DequantizeLinear", "TRT_FP8DequantizeLinear", "TRT_INT4DequantizeLinear"})


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RANDOM = _names("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial")
READS_SHAPE = _names("Shape Size")
DATA_SHAPED = _names("NonZero NonMaxSuppression Unique Compress Loop")
CONTROL_FLOW = _names("If Loop Scan")

# They only copy or pick elements, so they add no error of their own.
MOVES = _names(
    "Abs CenterCropPad Clip Compress Concat Constant ConstantOfShape DepthToSpace Dropout Expand EyeLike Flatten "
    "Gather GatherElements GatherND GlobalMaxPool Identity Max MaxPool MaxUnpool Min Neg OneHot Pad ReduceMax "
    "ReduceMin Relu Reshape ReverseSequence Shape Size Slice SpaceToDepth Split Squeeze Tile Transpose Trilu "
    "Unsqueeze Where"
)
# Their result depends on the order of values, which is arbitrary between ties.
RANKS = _names("ArgMax ArgMin Hardmax NonMaxSuppression TopK")
# The smallest change of an input can move their result by a whole step.
STEPS = (
    RANKS
    | QUANTIZERS
    | _names(
        "Cast CastLike Ceil DynamicQuantizeLinear Equal Floor Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual "
        "Mod NonZero Round Shrink Sign ThresholdedRelu Unique"
    )
)
# They run on tensor cores, where TF32 rounds their operands.
PRODUCTS = _names("Attention Conv ConvTranspose DeformConv Einsum Gemm GRU LSTM MatMul MultiHeadAttention RNN STFT")
# A builder fuses them into the kernel of the node before them.
ACTIVATIONS = _names("Clip Elu Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu Relu Selu Sigmoid Softplus Tanh")
# Their error grows with the number of terms summed.
SUMS = PRODUCTS | _names(
    "AveragePool CumSum GlobalAveragePool GlobalLpPool LpPool ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
    "ReduceMean ReduceProd ReduceSum ReduceSumSquare"
)
# They square their input inside, where it can overflow though input and output both fit.
SQUARES = _names(
    "GroupNormalization InstanceNormalization LayerNormalization LpNormalization MeanVarianceNormalization "
    "ReduceL2 RMSNormalization"
)
# Equal inputs cancel in them, but only up to the rounding of a mean, or of a Winograd or Fourier transform.
CANCELS = SQUARES | _names("Conv ConvTranspose")
# They work on tiles, or blend by rounded coordinates, so a channel's large values leak rounding into its zeros.
LEAKS = _names("Conv ConvTranspose DFT GridSample Resize RoiAlign STFT Upsample")
# GPUs approximate them to an absolute error, not a relative one.
APPROXIMATED = _names(
    "Acos Acosh Asin Asinh Atan Atanh Celu Cos Elu Erf Gelu GRU Log LogSoftmax LSTM Mish RNN Selu Sigmoid Sin Sinh "
    "Softplus Tan Tanh"
)

# Float inputs that say what to compute, rather than carry data.
_SETTING_SLOTS = {
    "Dropout": (1,),
    "NonMaxSuppression": (3, 4),
    "OneHot": (0, 1),
    "Pow": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "Upsample": (1,),
}


def is_setting(op_type: str, slot: int) -> bool:
    return slot in _SETTING_SLOTS.get(op_type, ())


def is_quantizing(node: Node) -> bool:
    return node.op_type in QUANTIZERS or node.op_type in DEQUANTIZERS
