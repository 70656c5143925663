#!/bin/sh
# Installs the X server, Xfce, Chromium and noVNC, with each program that E2B's desktop SDK runs.
set -eu
export DEBIAN_FRONTEND=noninteractive

apt-get update --quiet
apt-get install --quiet --yes --no-install-recommends \
  xvfb x11-utils x11-xserver-utils xdotool scrot xclip x11vnc net-tools \
  xfce4-session xfwm4 xfdesktop4 xfce4-panel xfce4-terminal thunar mousepad \
  dbus-x11 xdg-utils libgtk-3-bin librsvg2-common \
  fonts-dejavu-core fonts-liberation fonts-noto-color-emoji \
  chromium

# Only noVNC's pages are wanted. Installing its package would bring NumPy and parts of OpenStack.
cd /tmp
apt-get download novnc
dpkg --extract novnc_*.deb novnc
mv novnc/usr/share/novnc /opt/noVNC
mv novnc/usr/share/doc/novnc/copyright /opt/noVNC/
pip install --no-cache-dir --no-deps --root-user-action ignore websockify==0.13.0

apt-get clean
rm -rf novnc novnc_*.deb /var/lib/apt/lists/*
