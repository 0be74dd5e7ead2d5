"""What Huawei's own tests import from `torch_npu.testing`. Nothing here needs hypothesis."""
