"""Each product's plan: its operands and epilogue, given to `plan_product`."""

from infernel.device.operands import dense_operand
from infernel.device.packed_operands import NVFP4_GAIN, awq_operand, gptq_operand, nvfp4_operand, qserve_operand
from infernel.gemm.loop_device import block_scales_of, epilogue_of
from infernel.gemm.matmul_kernel import plan_product
from infernel.gemm.nvfp4 import Nvfp4Matmul
from infernel.gemm.qserve import QserveMatmul
from infernel.gemm.scaled import BlockScaledMatmul, ScaledMatmul
from infernel.gemm.weight_only import AwqMatmul, GptqMatmul
from infernel.runtime.plan import Plan
from infernel.runtime.target import Target


def plan_scaled(call: ScaledMatmul, target: Target) -> Plan:
    epilogue = epilogue_of(x_scale=call.x_scale, weight_scale=call.weight_scale, bias=call.bias)
    return plan_product(
        dense_operand(call.x, target), dense_operand(call.weight, target, is_weight=True), epilogue, call.out, target
    )


def plan_block_scaled(call: BlockScaledMatmul, target: Target) -> Plan:
    x, weight = dense_operand(call.x, target), dense_operand(call.weight, target, is_weight=True)
    scales = block_scales_of(call.x_scales, call.weight_scales)
    return plan_product(x, weight, epilogue_of(bias=call.bias), call.out, target, scales)


def plan_nvfp4(call: Nvfp4Matmul, target: Target) -> Plan:
    x, weight = nvfp4_operand(call.x, call.x_scales, target), nvfp4_operand(call.weight, call.weight_scales, target)
    epilogue = epilogue_of(weight_scale=call.alpha, bias=call.bias, gain=NVFP4_GAIN)
    return plan_product(x, weight, epilogue, call.out, target)


def plan_gptq(call: GptqMatmul, target: Target) -> Plan:
    x = dense_operand(call.x, target, call.permutation)
    options = call.bits, call.shuffled, call.zero_offset
    weight = gptq_operand(call.weight, call.scales, call.zeros, call.groups, *options, target, call.group_size)
    return plan_product(x, weight, epilogue_of(bias=call.bias), call.out, target)


def plan_awq(call: AwqMatmul, target: Target) -> Plan:
    weight = awq_operand(call.weight, call.scales, call.zeros, target, call.group_size)
    return plan_product(dense_operand(call.x, target), weight, epilogue_of(bias=call.bias), call.out, target)


def plan_qserve(call: QserveMatmul, target: Target) -> Plan:
    weight = qserve_operand(call.weight, call.group_scales, call.group_zeros, call.group_size)
    epilogue = epilogue_of(
        x_scale=call.x_scale, weight_scale=call.weight_scale, x_sum=call.x_sum, weight_offset=call.weight_offset
    )
    return plan_product(dense_operand(call.x, target), weight, epilogue, call.out, target)
