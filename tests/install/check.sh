#!/bin/sh
# check.sh CMAKE BUILD GENERATOR: installs the build, moves the result, and runs programs against it.
set -eu
cmake=$1
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

"$cmake" --install "$2" --prefix "$folder/installed"
mv "$folder/installed" "$folder/moved"
for language in C CXX; do
  "$cmake" -S "$(dirname "$0")" -B "$folder/$language" -G "$3" -DLANGUAGE=$language \
    -DCMAKE_PREFIX_PATH="$folder/moved"
  "$cmake" --build "$folder/$language"
  ATTENTILE_BACKEND=cpu "$folder/$language/program"
done
