"""Turns a plan's kernels into GPU binaries."""


def gpu_stages(plan):
    raise NotImplementedError
