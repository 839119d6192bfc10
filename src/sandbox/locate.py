"""Print the real interpreter behind `python3`, and the folders that it needs to read."""

import importlib.util
import json
import os
import sys

if sys.version_info < (3, 9):  # noqa: UP036
    sys.exit("Python 3.9 or newer is needed, and this is " + sys.version.split()[0])

paths = [*sys.path, os.path.join(sys.base_prefix, "lib"), os.path.join(sys.prefix, "pyvenv.cfg"), sys.executable]
if os.path.exists("/proc/self/maps"):
    with open("/proc/self/maps") as maps:
        paths += [os.path.dirname(line[line.find("/") :]) for line in maps if ".so" in line and "/" in line]
readable = sorted({os.path.realpath(path) for path in paths if path and os.path.exists(path)})
about = {"executable": sys.executable, "version": sys.version.split()[0], "readable": readable}
pytest = importlib.import_module("_pytest").__version__ if importlib.util.find_spec("_pytest") else "0"
print(json.dumps({**about, "has_pytest": int(pytest.split(".")[0]) >= 7}))
