"""Run commands as a user does, each in its own process."""

import json
import os
import subprocess
import sys

FACTORY = sys.executable, "-m", "factory"


def start(folder, *arguments, program=FACTORY, stderr=subprocess.PIPE, **environment):
    return subprocess.Popen(
        [*program, *map(str, arguments), "--json"],
        cwd=folder,
        env=os.environ | {"FACTORY_WORKSPACE": "", "RAY_ADDRESS": ""} | environment,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )


def finish(process, exit_code=0, timeout_s=600):
    out, err = process.communicate(timeout=timeout_s)
    assert process.returncode == exit_code, err
    assert "Traceback" not in err
    return json.loads(out)


def factory(folder, *arguments, exit_code=0, **environment):
    return finish(start(folder, *arguments, **environment), exit_code)
