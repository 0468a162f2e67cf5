"""Each product's plan: its operands and epilogue, given to `plan_product`."""

from infernel.gemm.loop_device import block_scales_of, epilogue_of
from infernel.gemm.matmul_kernel import plan_product
from infernel.gemm.nvfp4 import Nvfp4Matmul
from infernel.gemm.qserve import QserveMatmul
from infernel.gemm.scaled import BlockScaledMatmul, ScaledMatmul
from infernel.gemm.weight_only import AwqMatmul, GptqMatmul
from infernel.quant.packed_device import NVFP4_GAIN, awq_operand, gptq_operand, nvfp4_operand, qserve_operand
from infernel.quant.tile_device import dense_operand
from infernel.runtime.gpu import Gpu
from infernel.runtime.plan import Plan


def plan_scaled(call: ScaledMatmul, gpu: Gpu) -> Plan:
    epilogue = epilogue_of(x_scale=call.x_scale, weight_scale=call.weight_scale, bias=call.bias)
    return plan_product(
        dense_operand(call.x, gpu), dense_operand(call.weight, gpu, is_weight=True), epilogue, call.out, gpu
    )


def plan_block_scaled(call: BlockScaledMatmul, gpu: Gpu) -> Plan:
    x, weight = dense_operand(call.x, gpu), dense_operand(call.weight, gpu, is_weight=True)
    scales = block_scales_of(call.x_scales, call.weight_scales)
    return plan_product(x, weight, epilogue_of(bias=call.bias), call.out, gpu, scales)


def plan_nvfp4(call: Nvfp4Matmul, gpu: Gpu) -> Plan:
    x, weight = nvfp4_operand(call.x, call.x_scales, gpu), nvfp4_operand(call.weight, call.weight_scales, gpu)
    epilogue = epilogue_of(weight_scale=call.alpha, bias=call.bias, gain=NVFP4_GAIN)
    return plan_product(x, weight, epilogue, call.out, gpu)


def plan_gptq(call: GptqMatmul, gpu: Gpu) -> Plan:
    x = dense_operand(call.x, gpu, call.permutation)
    options = call.bits, call.shuffled, call.zero_offset
    weight = gptq_operand(call.weight, call.scales, call.zeros, call.groups, *options, gpu, call.group_size)
    return plan_product(x, weight, epilogue_of(bias=call.bias), call.out, gpu)


def plan_awq(call: AwqMatmul, gpu: Gpu) -> Plan:
    weight = awq_operand(call.weight, call.scales, call.zeros, gpu, call.group_size)
    return plan_product(dense_operand(call.x, gpu), weight, epilogue_of(bias=call.bias), call.out, gpu)


def plan_qserve(call: QserveMatmul, gpu: Gpu) -> Plan:
    weight = qserve_operand(call.weight, call.group_scales, call.group_zeros, call.group_size)
    epilogue = epilogue_of(
        x_scale=call.x_scale, weight_scale=call.weight_scale, x_sum=call.x_sum, weight_offset=call.weight_offset
    )
    return plan_product(dense_operand(call.x, gpu), weight, epilogue, call.out, gpu)
