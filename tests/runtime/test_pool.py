import gc
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import hlofuse
from support.modules import module

SQUARES = "ENTRY e { x = s32[500,1000] parameter(0)  ROOT y = s32[500,1000] multiply(x, x) }"


def run_python(code):
    preamble = f"import os, signal, threading, time, numpy as np, hlofuse\nSQUARES = {SQUARES!r}\n"
    done = subprocess.run(
        [sys.executable, "-c", preamble + textwrap.dedent(code)], capture_output=True, timeout=100
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().split()


def test_results_do_not_depend_on_the_thread_count():
    def function(x, w, indices):
        y = jax.nn.softmax(x @ w)
        return y, x.sum(), x.sum(0), x[:, :9].T @ x[:, :7], jax.ops.segment_sum(x, indices, 10), x.cumsum(1)

    rng = np.random.default_rng(0)
    arguments = (
        *(rng.standard_normal(s, np.float32) for s in ((4000, 300), (300, 200))),
        np.arange(4000, dtype="i4") % 10,
    )
    text = jax.jit(function).lower(*arguments).as_text("hlo")
    one, *others = (
        [x.tobytes() for x in hlofuse.compile(text, threads=n)(*arguments)] for n in (1, 2, 7, 64)
    )
    assert all(other == one for other in others)


def test_concurrent_callers_each_get_their_own_answer():
    source = module("""x = s32[300,400] parameter(0)  y = s32[300,400] multiply(x, x)
    ROOT r = s32[400] reduce(y, s32[] constant(0)), dimensions={0}, to_apply=add_s32""")
    executable = hlofuse.compile(source, threads=4, opt_level=0)
    assert executable.workspace_bytes

    def call(k):
        return (executable(np.full((300, 400), k, np.int32))[0] == 300 * k * k).all()

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(call, range(600)))


def test_threads_may_compile_and_drop_executables_at_once():
    def compile_and_call(k):
        text = f"ENTRY e {{ x = s32[] parameter(0)  ROOT y = s32[] add(x, s32[] constant({k})) }}"
        (result,) = hlofuse.compile(text)(1)
        gc.collect(0)
        return int(result)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(compile_and_call, range(40))) == list(range(1, 41))


def test_denormals_flush_inside_and_the_callers_mode_comes_back():
    executable = hlofuse.compile(
        "ENTRY e { x = f32[400000] parameter(0)  ROOT y = f32[400000] multiply(x, x) }"
    )
    x = np.full(400_000, 1e-20, np.float32)
    assert not executable(x)[0].any()
    assert (x * x).all()


def test_the_pool_starts_on_demand_and_again_after_a_fork():
    counts = run_python("""
        def threads(): return len(os.listdir("/proc/self/task"))
        x, before = np.full((500, 1000), 3, np.int32), threads()
        executable = hlofuse.compile(SQUARES, threads=3)
        print(threads() - before, executable(x)[0].min(), threads() - before, flush=True)
        if os.fork() == 0:
            print(executable(x)[0].min(), threads(), flush=True)
            os._exit(0)
        os.wait()
    """)
    assert counts == ["0", "9", "2", "9", "3"]


def test_ctrl_c_stops_an_endless_loop_and_the_executable_still_works():
    printed = run_python("""
        executable = hlofuse.compile('''
            more { i = s32[] parameter(0)  ROOT go = pred[] compare(i, s32[] constant(9)), direction=NE }
            step { i = s32[] parameter(0)  ROOT next = s32[] add(i, s32[] constant(2)) }
            ENTRY e { ROOT w = s32[] while(s32[] parameter(0)), condition=more, body=step }''')
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            executable(0)
        except KeyboardInterrupt:
            print("interrupted", executable(1)[0])
    """)
    assert printed == ["interrupted", "9"]
