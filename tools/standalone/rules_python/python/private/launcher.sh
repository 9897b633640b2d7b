#!/bin/sh
# The template of every py_binary and py_test.
if [ -d "$0.runfiles" ]; then
  RUNFILES_DIR=$0.runfiles
fi
RUNFILES_DIR=$(cd "${RUNFILES_DIR:-$TEST_SRCDIR}" && pwd) || exit
PYTHONPATH=%imports%
export RUNFILES_DIR PYTHONPATH
exec %python% -P %main% "$@"
