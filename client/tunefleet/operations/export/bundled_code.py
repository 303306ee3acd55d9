"""Writes a run's uploaded functions back into files that a spec can name."""

from pathlib import Path

from tunefleet.operations.export.downloads import write_within
from tunefleet_common.spec.functions import Bundle, Function
from tunefleet_common.system.source_files import module_name

_LOADER_FILE = "pickled_function.py"
_LOADER = '''"""Loads a function that was given to tunefleet as a Python object."""

import base64
import pickle
import sys

if False:  # tunefleet sends the files that this one names.
    {imports}

if "%d.%d" % sys.version_info[:2] != {python!r}:
    raise RuntimeError("This function was pickled by Python %s, and no other version can load it." % {python!r})

{name} = pickle.loads(base64.b64decode({pickle!r}))
'''


def write_code(function: Function, code: Bundle, folder: Path) -> str:
    """Returns the function's `file.py:name`, relative to `folder`."""
    files, entry, name = dict(code.files), code.entry, function.call.rpartition(":")[2]
    if code.pickle:
        entry, name = _LOADER_FILE, name if name.isidentifier() else "function"
        modules = [module_name(file) for file in files]
        imports = f"import {', '.join(modules)}" if modules else "pass"
        files[entry] = _LOADER.format(imports=imports, python=function.python, name=name, pickle=code.pickle)
    for file, source in files.items():
        write_within(folder, file, [source.encode()])
    return f"{entry}:{name}"
