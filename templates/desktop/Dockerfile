FROM base

COPY install-desktop.sh /opt/berth/
RUN /opt/berth/install-desktop.sh

COPY install-tools.sh close_range.c /opt/berth/
RUN /opt/berth/install-tools.sh

COPY packet_mode.c /opt/berth/
RUN gcc -shared -fPIC -O2 /opt/berth/packet_mode.c -o /opt/berth/packet_mode.so

COPY root /

ENV DISPLAY=:0 LANG=C.UTF-8 NO_AT_BRIDGE=1
USER user
HEALTHCHECK CMD ["curl", "--fail", "--silent", "http://127.0.0.1:49998/healthz"]
CMD ["/opt/berth/start.sh"]
