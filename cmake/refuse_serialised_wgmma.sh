#!/bin/sh
# Runs a compile command, and fails it if ptxas serialised a kernel's wgmma instructions. ptxas
# reports that as information, which -Werror does not reach.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in *"Potential Performance Loss"*) exit 1 ;; esac
exit $status
