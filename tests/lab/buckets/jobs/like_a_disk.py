"""Does the same in a mounted bucket and in a folder of the disk, and requires the same results of both."""

import mmap
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

SHELL = """
mkdir -p a/b/c a/empty 'odd [1] %20?#é'; echo 1 >a/b/c/f; echo 2 >'odd [1] %20?#é/ x+y '; touch nothing
for n in 1 2 3; do /bin/echo $n; done >loop; echo 4 >>loop; sed -i s/2/two/ loop; truncate -s 9 loop
touch -d @1000000000 a/b/c/f; cp -rp a copy; tar cf - a | tar xf - -C copy; stat -c %Y copy/b/c/f copy/a/b/c/f
mv a moved; mv moved/b/c/f moved; rm -r copy/a; mv -T copy moved 2>&1 || rmdir moved 2>&1 || mv -T copy moved/empty
mkdir open; exec 7>open/log; echo before >&7; ls open; mv open shut; echo after >&7; exec 7>&-
"""


def seek_and_write():
    draw = random.Random(1)
    Path("random").write_bytes(draw.randbytes(3_000_000))
    with open("random", "r+b", buffering=0) as file:
        for _ in range(20):
            os.pwrite(file.fileno(), draw.randbytes(draw.randrange(200_000)), draw.randrange(4_000_000))
            yield os.pread(file.fileno(), 100, draw.randrange(4_000_000))
        with mmap.mmap(file.fileno(), 0) as memory:
            memory[5000:5003] = b"map"
    with open("random", "rb", buffering=0) as file:
        yield from (os.pread(file.fileno(), 10_000, draw.randrange(4_000_000)) for _ in range(8))


def use_deleted_files():
    with tempfile.TemporaryFile(dir=".") as file:
        file.write(b"scratch")
        file.seek(0)
        yield file.read()
    Path("deleted").write_text("still here")
    with open("deleted", "r+") as file:
        os.unlink("deleted")
        yield file.read(), file.write("and more")


def results_in(folder):
    os.chdir(folder)
    found = [subprocess.check_output(["bash", "-ec", SHELL]), *seek_and_write(), *use_deleted_files()]
    with closing(sqlite3.connect("db")) as database:
        database.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (1)")
    return found, {str(path): path.is_dir() or path.read_bytes() for path in Path().rglob("*")}


(results, tree), (wanted_results, wanted_tree) = results_in(sys.argv[1]), results_in(tempfile.mkdtemp())
assert results == wanted_results, results[0]
assert tree == wanted_tree, [name for name in {*tree, *wanted_tree} if tree.get(name) != wanted_tree.get(name)]
