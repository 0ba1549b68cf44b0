"""Lets a page's test follow commands that add a source and rebuild, without compiling anything."""

import shlex
import shutil

from support.manual import write_script
from support.programs import BUILD, ROOT


def stand_in_for_build(checkout, registry, programs):
    """Gives the checkout its own copy of `registry`, and a cmake that replaces each of `programs` by a command.

    The commands name programs of tests/CMakeLists.txt, which were built with the examples.
    """
    (checkout.folder / registry).parent.mkdir(parents=True)
    shutil.copy(ROOT / registry, checkout.folder / registry)
    built = checkout.folder / "build/rebuilt"
    for name, command in programs.items():
        program, _, options = command.partition(" ")
        write_script(built / name, f'exec {shlex.quote(str(BUILD / "tests" / program))} "$@" {options}')
    # lm-sweep starts the lm-train that lies beside it, so a wrapper would lead it back to the real build.
    shutil.copy(BUILD / "bin/lm-sweep", built)
    write_script(checkout.folder / "build/bin/cmake", "cp build/rebuilt/* build/bin/")
