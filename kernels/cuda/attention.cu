/* Chooses between the two paths of attention. They save the same values, so backward may take either. */
#include "kernels/cuda/attention.cuh"

static bool suits_tensor_cores(const lm_attention_args *a, lm_tensor d_qkv = {}, lm_tensor d_out = {}) {
    return a->qkv.dtype != LM_F32 && a->head_dim <= WIDEST_FLASH_HEAD && heads_are_aligned(8, a, d_qkv, d_out);
}

static void attention(lm_device *device, const lm_attention_args *a) {
    if (suits_tensor_cores(a))
        lm_cuda_flash_attention(device, a);
    else
        lm_cuda_simple_attention(device, a);
}

static void attention_backward(lm_device *device, lm_tensor d_qkv, lm_tensor d_out, const lm_attention_args *a) {
    if (suits_tensor_cores(a, d_qkv, d_out)) return lm_cuda_flash_attention_backward(device, d_qkv, d_out, a);
    lm_cuda_simple_attention_backward(device, d_qkv, d_out, a);
    lm_rope_backward(device, d_qkv, a);
}

void lm_cuda_install_attention(lm_device *device) {
    device->attention = attention;
    device->attention_backward = attention_backward;
    device->attention_decode = lm_cuda_attention_decode;
}
