from npu_emu.testing._upstream.case import TestCase, run_tests
