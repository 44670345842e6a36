"""Holds memory on a real NVIDIA GPU. As a program, it is a worker that escapes its session and SIGTERM."""

import ctypes
import os
import signal
import sys


def hold(megabytes):
    cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(megabytes << 20)) == 0


if __name__ == "__main__":
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    hold(int(sys.argv[1]))
    print(flush=True)
    signal.alarm(120)
    signal.pause()
