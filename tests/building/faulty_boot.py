"""A real build worker whose driver misbehaves when it meets certain names in a kernel."""

import ctypes
import os
import runpy
import socket
import subprocess


def misbehave(code):
    if "fault_noise" in code:
        os.write(1, b"noise on stdout\n")
        os.write(2, b"noise on stderr\n")
    if "fault_gate" in code or "fault_hang" in code:
        child = subprocess.Popen(["sleep", "600"]).pid if "fault_hang" in code else 0
        with socket.socket(socket.AF_UNIX) as gate:
            gate.connect(os.environ["FAULT_GATE"])
            gate.sendall(f"{os.getpid()} {child} {os.environ['TMPDIR']}".encode())
            while child:
                ctypes.PyDLL(None).pause()  # with the GIL held
            gate.recv(1)
    if "fault_crash" in code:
        os.write(2, b"last words\n")
        ctypes.string_at(0)


def wrap(owner, name, describe):
    real = getattr(owner, name)

    def faulty(*args, **named):
        misbehave(describe(*args, **named))
        return real(*args, **named)

    setattr(owner, name, faulty)


def late(names):
    return "fault_gate" if "fault_late" in str(names) else ""


def main():
    pipes = runpy.run_path(os.environ["REAL_BOOT"])["prepare"]()
    from aiogpu._building import worker

    real_open = worker._open

    def faulty_open(target):
        if target.backend == "opencl":
            from aiogpu._backends.opencl.compiler import Compiler

            wrap(Compiler, "build", lambda _, source, options: source)
            wrap(Compiler, "compile", lambda _, source, options: source)
            wrap(Compiler, "binary", lambda self, program, _: late(self.kernel_names(program)))
        elif target.backend == "cuda":
            from aiogpu._building.cuda_tasks import CudaTasks

            wrap(CudaTasks, "_build", lambda _, bundle, relocatable: bundle.main.text)
        else:
            from aiogpu._backends.vulkan import pipelines
            from aiogpu._building import shaders

            wrap(pipelines, "precompile", lambda _, part: repr(part.signatures))
            wrap(pipelines, "precompile", lambda _, part: late(part.signatures))
            wrap(shaders, "check_unit", lambda unit, *_: unit.text)
        return real_open(target)

    worker._open = faulty_open
    worker.serve(*pipes)


if __name__ == "__main__":
    main()
