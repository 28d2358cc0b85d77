# Makes the commands of a package in $NPM_CONFIG_PREFIX run on our Node, whatever the image has.
# It replaces npm's links with scripts, and changes no file of the package.
set -eu

cd "$NPM_CONFIG_PREFIX"
mkdir -p bin libexec
ln -s /.reeval/libexec/node libexec/node
for link in bin/*; do
  [ -L "$link" ] || continue
  program=$(readlink -f "$link")
  node=$(head -c 200 "$program" | sed -nE "1s,^#! *\S*/(env( -S)? +)?node\b,$PWD/libexec/node,p")
  if [ -n "$node$LAUNCHER_LINE" ]; then
    rm "$link"
    printf '#!/bin/sh\n%s\nexec %s "%s" "$@"\n' "$LAUNCHER_LINE" "$(echo "$node" | tr -d '\r')" \
      "$program" > "$link"
    chmod 755 "$link"
  fi
done
chmod -R a+rX .
