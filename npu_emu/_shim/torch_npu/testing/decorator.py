from npu_emu.testing._upstream.parametrize import Dtypes, Formats, instantiate_tests
