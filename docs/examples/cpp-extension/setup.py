from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

setup(
    name="example-attention",
    py_modules=[],
    ext_modules=[CppExtension("_attention", ["csrc/attention.cpp"])],
    cmdclass={"build_ext": BuildExtension.with_options(no_python_abi_suffix=True)},
)
