#!/bin/sh
# Gives an image what clients expect of every sandbox: /bin/bash, and the user named $1.
# It runs as root inside the build, and uses only what the smallest images have.
set -eu
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
name=$1
newline='
'

# contains FILE TEXT
contains() {
  [ -f "$1" ] || return 1
  case "$newline$(cat "$1")" in *"$2"*) ;; *) return 1 ;; esac
}

# append FILE LINE, also to a file whose last line is not ended.
append() {
  before=
  [ ! -s "$1" ] || before=$(cat "$1")$newline
  printf '%s\n' "$before$2" >"$1"
}

provide_bash() {
  if bash=$(command -v bash) && [ -x "$bash" ]; then
    ln -s "$bash" /bin/bash
    return
  fi
  echo "the image has no bash, so /bin/bash runs /bin/sh; install bash if commands need it"
  printf '#!/bin/sh\nexec /bin/sh "$@"\n' >/bin/bash
  chmod 755 /bin/bash
}

# Commands run in a login shell, whose profile would replace the image's PATH.
# shellcheck disable=SC2016 # That shell expands these.
keep_path() {
  profile=$(cat /etc/profile)
  printf '%s\n' 'berth_path=$PATH' "$profile" >/etc/profile
  mkdir -p /etc/profile.d
  echo 'PATH=${berth_path:-$PATH}; unset berth_path' >/etc/profile.d/00-berth-path.sh
}

add_user() {
  case $name in
    -* | .* | *[!A-Za-z0-9._-]*) echo "$name cannot be a user's name" && exit 1 ;;
  esac
  id=1000
  while contains /etc/passwd ":$id:" || contains /etc/group ":$id:"; do
    id=$((id + 1))
  done
  [ -s /etc/passwd ] || append /etc/passwd root:x:0:0:root:/root:/bin/sh
  [ -s /etc/group ] || append /etc/group root:x:0:
  append /etc/passwd "$name:x:$id:$id::/home/$name:/bin/bash"
  contains /etc/group "$newline$name:" || append /etc/group "$name:x:$id:"
  [ ! -f /etc/shadow ] || append /etc/shadow "$name:!:::::::"
  mkdir -p /home
  [ -e "/home/$name" ] || [ ! -d /etc/skel ] || cp -R /etc/skel "/home/$name"
  mkdir -p "/home/$name"
  chown -R "$id:$id" "/home/$name"
  echo "added the user $name, with the ID $id"
}

[ -e /bin/bash ] || provide_bash
if contains /etc/profile PATH= && ! contains /etc/profile berth_path; then
  keep_path
fi
contains /etc/passwd "$newline$name:" || add_user
