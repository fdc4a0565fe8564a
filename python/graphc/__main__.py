"""usage: python -m graphc (SCRIPT | -m MODULE | -c CODE) [ARGUMENT...]

Runs a program as Python would, but `import onnxruntime` gives graphc, in its subprocesses too.
"""

import os
import subprocess
import sys

from ._install import STAND_IN


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__, end="", file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    paths = [str(STAND_IN), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # Python's own flags, such as -u, are those before `-m graphc`.
    before = sys.orig_argv[1 : -len(arguments)]
    flags = before[:-2] if before[-2:] == ["-m", "graphc"] else []
    if sys.flags.ignore_environment:
        sys.exit("python -m graphc sets PYTHONPATH, which -E and -I ignore; call graphc.install()")
    command = [sys.executable, *flags, *arguments]
    if sys.platform == "win32":
        return subprocess.call(command)
    os.execv(sys.executable, command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
