"""Families of operators that the rules treat alike."""


def op_set(names: str) -> frozenset[str]:
    return frozenset(names.split())


RESHAPES = op_set("Reshape Squeeze Unsqueeze Flatten Identity")
GATHERS = op_set("Gather GatherND GatherElements Compress")
SCATTERS = op_set("ScatterND ScatterElements")
CUTS = op_set("Split Slice SplitToSequence SequenceAt")
CASTS = op_set("Cast CastLike")
COMPARISONS = op_set("Equal Less Greater LessOrEqual GreaterOrEqual")
MEASURES = op_set("Shape Size")
GEMMS = op_set("Gemm com.microsoft.FusedGemm")
LINEAR_OPS = GEMMS | op_set("MatMul Einsum GroupedMatMul com.microsoft.FusedMatMul com.microsoft.MatMulNBits")
BROADCASTING = COMPARISONS | op_set("Add Sub Mul Div Pow Max Min Sum Mod Where And Or Xor")
SAME_SHAPE = op_set(
    "Cast CastLike Identity Softmax LogSoftmax Hardmax Sigmoid Softplus Relu Gelu Tanh Erf Exp Log Sqrt Neg Abs Not "
    "Floor Ceil Sign Clip Reciprocal CumSum Dropout ScatterElements ScatterND QuantizeLinear DequantizeLinear "
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization SkipLayerNormalization BatchNormalization "
    "SkipSimplifiedLayerNormalization QuickGelu FastGelu BiasGelu Swish SwiGLU GeGLU LeakyRelu MoE QMoE GatedAdd"
)
# What may compute indices, masks and shapes inside a region. The proof checks what they add up to.
INDEX_OPS = (RESHAPES | GATHERS | SCATTERS | CUTS | CASTS | COMPARISONS | MEASURES) | op_set(
    "Add Sub Mul Div Mod Neg Abs Sign Floor Ceil Min Max Clip Sum Where CumSum Range OneHot And Or Xor Not NonZero "
    "TopK ConstantOfShape Concat Expand Tile Transpose Pad ReduceSum ReduceMax ReduceMin ReduceProd"
)
