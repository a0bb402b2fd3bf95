# Our targets use only Bazel's built-in Python rules, so they build without any download.

load("//bazel:stand_ins.bzl", "stand_in")

stand_in(
    name = "bazel_skylib",
    file = "bzl_library.bzl",
    rules = ["bzl_library"],
)

stand_in(
    name = "rules_cc",
    file = "cc/defs.bzl",
    rules = [
        "cc_library",
        "cc_toolchain",
        "cc_toolchain_suite",
    ],
)

stand_in(
    name = "rules_python",
    file = "python/defs.bzl",
    rules = [
        "py_binary",
        "py_runtime_pair",
        "py_test",
    ],
)
