# Fills the runtime volume with programs that run in any Linux image. It runs in the default image.
set -eu

root=/.reeval
apt-get update -o APT::Update::Error-Mode=any
apt-get install --yes --no-install-recommends busybox-static patchelf

cd $root
mkdir -p bin busybox lib/node libexec share
libc=$(ldd /bin/bash | awk '$1 == "libc.so.6" {print $3}')
loader=$(patchelf --print-interpreter /bin/bash)
printf '%s\n' "$loader" "${libc%/*}" > share/glibc-paths

# The loader is told to preload from a file that cannot exist, so that the image has no say in it.
sed 's|/etc/ld\.so\.preload|/dev/null/.preload|g' "$loader" > libexec/ld.so
chmod 755 libexec/ld.so

copy_libraries() {
  folder=$1
  shift
  ldd "$@" | awk '$2 == "=>" && $3 ~ /^\// {print $3}' | sort -u | xargs cp -L -t "$folder"
}

# An RPATH, unlike a RUNPATH, comes before LD_LIBRARY_PATH and holds for libraries' own needs.
point_at() {
  patchelf --set-interpreter $root/libexec/ld.so "$2"
  patchelf --force-rpath --set-rpath "$1" "$2"
}

# Agents' own binaries expect these of any glibc system.
for name in libc.so.6 libm.so.6 libdl.so.2 librt.so.1 libpthread.so.0 libutil.so.1 \
  libresolv.so.2 libgcc_s.so.1 libstdc++.so.6; do
  cp -L "${libc%/*}/$name" lib
  echo $name >> share/glibc-paths
done

stdlib=$(/usr/bin/python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
cp -a "$stdlib" lib
(cd "lib/${stdlib##*/}" && rm -rf config-* lib2to3 test sitecustomize.py)
cp -L /usr/bin/python3 /bin/bash bin
cp -a /usr/lib/git-core libexec
(cd libexec/git-core && rm -f git-daemon git-http-backend git-imap-send git-shell scalar)
cp -a /usr/share/git-core/templates share
copy_libraries lib "$stdlib"/lib-dynload/*.so
for program in bin/* $(find libexec/git-core -type f); do
  if patchelf --print-interpreter "$program" >/dev/null 2>&1; then
    copy_libraries lib "$program"
    point_at $root/lib "$program"
  fi
done

# Node may come with other versions of the same libraries.
copy_libraries lib/node /usr/local/bin/node
cp -L /usr/local/bin/node libexec
point_at $root/lib/node:$root/lib libexec/node

cp /bin/busybox libexec
for name in $(libexec/busybox --list); do
  ln -s ../libexec/busybox "busybox/$name"
done

# The image's own authorities come first, since they may include a company's.
cp /etc/ssl/certs/ca-certificates.crt share
bundles="/etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/cert.pem"
cat > "lib/${stdlib##*/}/sitecustomize.py" <<PYTHON
import os
for bundle in filter(os.path.exists, "$bundles".split()):
    os.environ.setdefault("SSL_CERT_FILE", bundle)
PYTHON
cat > bin/git <<SHELL
#!/bin/sh
for bundle in $bundles; do
  [ -e \$bundle ] && export GIT_SSL_CAINFO="\${GIT_SSL_CAINFO:-\$bundle}"
done
export GIT_EXEC_PATH=$root/libexec/git-core
export GIT_TEMPLATE_DIR="\${GIT_TEMPLATE_DIR-$root/share/templates}"
exec $root/libexec/git-core/git "\$@"
SHELL
chmod 755 bin/git

bin/python3 -m compileall -q "lib/${stdlib##*/}"
chmod -R a+rX .
bin/python3 -c 'import ctypes, sqlite3, ssl'
bin/bash -c 'bin/git --version && libexec/node --version'
