#!/bin/sh
# Makes a virtual environment that has pip and can compile extensions. Usage: PYTHON FOLDER
#
# Debian packages pip and Python's headers apart from Python. Where they are missing, this unpacks
# those packages into the environment, which needs no root.
set -eu
python=$1
"$python" -m venv --clear --without-pip "$2"
venv=$(cd "$2" && pwd)
version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')

unpack() {
  mkdir -p "$venv/debian/lists/partial"
  (
    cd "$venv/debian"
    apt="apt-get -qq -o Dir::State::lists=$PWD/lists -o Dir::Cache=$PWD -o APT::Sandbox::User=$(id -un)"
    $apt update
    $apt download "$1"
    dpkg-deb --extract "$1"_*.deb .
  )
}

if "$python" -c 'import ensurepip' 2>/dev/null; then
  "$venv/bin/python" -m ensurepip >/dev/null
  "$venv/bin/python" -m pip install --quiet --upgrade pip
else
  unpack python3-pip-whl
  wheel=$(ls "$venv"/debian/usr/share/python-wheels/pip-*.whl)
  "$venv/bin/python" "$wheel/pip" install --quiet --ignore-installed pip
fi

if [ ! -e "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ]; then
  unpack "libpython$version-dev"
  cp -r "$venv/debian/usr/include/python$version" "$venv/include/"
  cp "$venv"/debian/usr/include/*/"python$version/pyconfig.h" "$venv/include/python$version/"
fi
rm -rf "$venv/debian"
