#!/bin/sh
# Runs as root inside the new image, after its packages and the inherited settings are in place.
set -eu

# A login shell runs ahead of every command, so it starts no process, and it keeps the caller's PATH.
cat > /etc/profile <<'PROFILE'
if [ "${PS1-}" ] && [ "${BASH-}" ] && [ -f /etc/bash.bashrc ]; then
  export LANG="${LANG:-C.UTF-8}"
  . /etc/bash.bashrc
fi
for script in /etc/profile.d/*.sh; do
  if [ -r "$script" ]; then
    . "$script"
  fi
done
unset script
PROFILE
rm /etc/skel/.bash_logout
cp /etc/skel/.profile /root/.profile

useradd --create-home --uid 1000 --user-group --groups sudo --shell /bin/bash user
chmod 755 /home/user

mkdir -p /code /usr/local/lib/node_modules
chmod -R a+rwX,g-s /code /usr/local

update-ca-certificates

# There is no service manager, so packages must not try to start their services.
printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d

echo 'Acquire::Languages "none";' > /etc/apt/apt.conf.d/50berth
